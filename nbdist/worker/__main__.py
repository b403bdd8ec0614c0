"""``torchrun -m nbdist.worker HOST:PORT`` lends this host to a notebook's cluster."""

from nbdist.cluster.hosts.agent import main

if __name__ == "__main__":
    main()
