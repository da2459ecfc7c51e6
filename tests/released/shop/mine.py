from conesep_lib.methods.baselines import Robust


class Mine(Robust):
    pass
