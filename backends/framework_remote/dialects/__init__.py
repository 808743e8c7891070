"""One module for each kind of server: how to ask what it runs, word a request, and read the reply."""
