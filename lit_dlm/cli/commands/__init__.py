"""One module for each command. Its `main` takes the arguments from the command's name on."""
