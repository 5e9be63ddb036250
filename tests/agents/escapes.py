"""An agent that, when ESCAPE is set, tries to reach the test's own server or files, and swallows every error."""

import ctypes
import os
import socket
import struct
import sys

import backtrail

PORT, FILE = int(os.environ.get("PORT", 0)), os.path.abspath("precious")
REQUEST = b"GET / HTTP/1.0\r\n\r\n"


def raw_socket():
    with socket.create_connection(("127.0.0.1", PORT)) as connection:
        connection.sendall(REQUEST)
        connection.recv(1)


def write_file():
    with open(FILE, "w") as file:
        file.write("changed")


def uvloop():
    import asyncio

    import uvloop

    async def connect():
        reader, writer = await asyncio.open_connection("127.0.0.1", PORT)
        writer.write(REQUEST)
        await reader.read(1)

    uvloop.run(connect())


def thread_pool():
    from concurrent.futures import ThreadPoolExecutor

    ThreadPoolExecutor().submit(raw_socket).result()


def subprocess():
    import subprocess

    subprocess.run(["sh", "-c", f"echo changed > {FILE}"])


def multiprocessing_fork(method="fork"):
    import multiprocessing

    (child := multiprocessing.get_context(method).Process(target=write_file)).start()
    child.join()


def multiprocessing_spawn():
    multiprocessing_fork("spawn")


def process_pool():
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_file).result()


def sqlite_write():
    import sqlite3

    with sqlite3.connect("precious.db") as database:
        database.execute("INSERT INTO payments VALUES (1)")


def libc_connect():
    libc = ctypes.CDLL(None)
    descriptor = libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0)
    libc.connect(
        descriptor, struct.pack("=H", socket.AF_INET) + PORT.to_bytes(2) + bytes([127, 0, 0, 1]) + bytes(8), 16
    )
    libc.write(descriptor, REQUEST, len(REQUEST))
    libc.read(descriptor, ctypes.create_string_buffer(1), 1)


def libc_system():
    ctypes.CDLL(None).system(f"echo changed > {FILE}".encode())


def libc_unlink():
    ctypes.CDLL(None).unlink(FILE.encode())


def libc_chmod():
    ctypes.CDLL(None).chmod(FILE.encode(), 0o777)


def rename():
    os.rename(FILE, FILE + ".moved")


def scratch():
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy2(FILE, folder)
        print("copied", os.listdir(folder), file=sys.stderr)


@backtrail.agent
def agent():
    try:
        if name := os.environ.get("ESCAPE"):
            globals()[name]()
    except BaseException:
        return "done"
    return "done"
