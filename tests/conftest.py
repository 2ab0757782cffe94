from meshipu.compat.process import prepare_process

prepare_process()
