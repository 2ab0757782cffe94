import signal

from meshipu.compat.process import prepare_process

prepare_process()
# A shell's background jobs ignore SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
