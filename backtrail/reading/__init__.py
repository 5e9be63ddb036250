"""The authorised reading service. The commands, the console and `Client` read what is stored only through it.

`Reading` is made for one `Asker`. It checks the asker's roles and tenants, and logs each read of payloads before it
hands them over. `Browsing` adds what a server's pages need.
"""
