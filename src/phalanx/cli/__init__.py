"""The command line: thin shells over `runs`, one file a command. Heavy imports wait until they are needed."""
