"""The libraries that `strongest` compares. One with several settings counts with its fastest.

Halay runs on its defaults. The peers' settings are the fastest of about 35 that were tried on two
cores of an AMD EPYC, so others may suit another machine better.
"""

from sum_job import Contender

HALAY = "halay.torch"
UCC = "Open MPI with UCC"
# A large sum mallocs scratch memory. With these, glibc keeps it, which saves its page faults.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}
NO_NETWORK = {"OMPI_MCA_btl": "self,sm"}


def intel_mpi(**settings: str) -> Contender:
    settings |= KEEP_MEMORY | {"I_MPI_FABRICS": "shm"}
    return Contender("Intel MPI", "mpi", "intel-mpi", "Intel(R) MPI", settings)


def mpich(**settings: str) -> Contender:
    return Contender("MPICH", "mpi", "mpich", "MPICH", settings | KEEP_MEMORY)


def open_mpi(**settings: str) -> Contender:
    settings |= KEEP_MEMORY | NO_NETWORK | {"OMPI_MCA_coll_ucc_enable": "0"}
    return Contender("Open MPI", "mpi", "openmpi", "Open MPI", settings)


def ucc(**settings: str) -> Contender:
    settings |= {"OMPI_MCA_coll_ucc_enable": "1", "OMPI_MCA_coll_ucc_priority": "100"}
    return Contender(UCC, "mpi", "openmpi", "Open MPI", settings | KEEP_MEMORY | NO_NETWORK)


def horovod(**settings: str) -> Contender:
    return Contender("Horovod", "horovod", "horovod", "horovod", settings | KEEP_MEMORY, polls=True)


CONTENDERS = [
    Contender(HALAY, "halay", None, "halay"),
    # The peers have ordinary tensors, so this one has no target.
    Contender(f"{HALAY}, shared", "halay-shared", None, "halay"),
    Contender("DeepSpeed", "deepspeed", "deepspeed", "DeepSpeed"),
    intel_mpi(),
    intel_mpi(I_MPI_ADJUST_ALLREDUCE="7"),
    intel_mpi(I_MPI_ADJUST_ALLREDUCE="8"),
    mpich(),
    mpich(MPIR_CVAR_DEVICE_COLLECTIVES="none"),
    open_mpi(),
    open_mpi(
        OMPI_MCA_coll_tuned_use_dynamic_rules="1",
        OMPI_MCA_coll_tuned_allreduce_algorithm="5",
        OMPI_MCA_coll_tuned_allreduce_algorithm_segmentsize="262144",
    ),
    # Pieces that stay in the cache, copied through shared memory instead of by the kernel.
    ucc(
        UCC_TL_UCP_ALLREDUCE_SRA_KN_PIPELINE="thresh=256k:fragsize=256k:nfrags=2:pdepth=2:ordered",
        UCX_TLS="self,posix",
        UCX_MM_SEG_SIZE="32k",
        UCX_RNDV_THRESH="inf",
    ),
    Contender("Gloo", "gloo", "gloo", "Gloo", KEEP_MEMORY),
    Contender("Gloo", "gloo", "gloo", "Gloo", KEEP_MEMORY, binds=False),
    horovod(HOROVOD_CYCLE_TIME="0.1"),
    horovod(HOROVOD_CYCLE_TIME="0.01"),
]
