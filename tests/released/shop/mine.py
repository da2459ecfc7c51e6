from conesep_lib.methods.robust import Robust


class Mine(Robust):
    pass
