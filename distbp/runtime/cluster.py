class Cluster:
    workers: int
