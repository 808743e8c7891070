"""One module for each kind of server: how to ask what it runs, build a request, and parse the reply."""
