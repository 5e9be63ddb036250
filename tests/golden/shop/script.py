"""A program that knows nothing of Backtrail, for `backtrail record`."""

import os
import pathlib
import sys
import urllib.request

order = pathlib.Path("inbox/order.txt").read_text()
urllib.request.urlopen(f"{os.environ['SHOP_URL']}/ship", f"{order} {sys.argv[-1]}".encode()).close()
pathlib.Path("receipt.txt").write_text(order)
