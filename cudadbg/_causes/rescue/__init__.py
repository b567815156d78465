"""rescue=True: saving the run before an uncaught CheckError ends it."""
