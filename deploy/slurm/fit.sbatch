#!/bin/bash
# Fit on a Ray cluster that spans the allocation:  sbatch [SBATCH OPTIONS] fit.sbatch JOB [OPTIONS OF lpigd fit]
#SBATCH --job-name=lpigd
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@90
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

restarts=${SLURM_RESTART_COUNT:-0}
# A call that is longer than the time limit would be started again for ever.
most_restarts=${LPIGD_MOST_RESTARTS:-20}

options=()
for option in "$@"; do
    # A restart continues the journal that the first run began.
    [[ $option == --fresh && $restarts -gt 0 ]] || options+=("$option")
done

# A call has `cpus` on one node. Left to itself, a solver's mpirun would read the allocation instead: it would find one
# slot a node, start ranks on other nodes, and bind every call to the same cores. Your own settings win.
mpi_defaults=(
    OMPI_MCA_{ras,plm}"=^slurm" OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_hwloc_base_binding_policy=none # Open MPI 4
    PRTE_MCA_{ras,plm}"=^slurm" PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe                        # Open MPI 5
    PRTE_MCA_hwloc_default_binding_policy=none
    HYDRA_RMK=user HYDRA_LAUNCHER=fork                                                                    # MPICH
)
for setting in "${mpi_defaults[@]}"; do
    [[ -v ${setting%%=*} ]] || export "${setting?}"
done

out_of_time=false
trap 'out_of_time=true' USR1

start_ray() {
    # A Ray that we may not start is an error now, and not after a wait for its nodes.
    python -m lpigd_dist.workers.ray_release

    # In the environment, and never on a command line, where other users could read it.
    RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

    if ((SLURM_JOB_NUM_NODES == 1)); then
        export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # loopback alone, on Linux too
        head=127.0.0.1
    else
        # Not this host's own entry for its name, which is often 127.0.1.1, but its address on the way to another node.
        other=$(scontrol show hostnames | grep -vxF "$SLURMD_NODENAME" | sed -n 1p)
        other=$(scontrol show node "$other" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
        head=$(python -c 'import socket, sys
probe = socket.socket(type=socket.SOCK_DGRAM)
probe.connect((sys.argv[1], 1))  # chooses a route, and sends nothing
print(probe.getsockname()[0])' "$other")
    fi
    port=$(python -c 'import socket, sys; print(socket.create_server((sys.argv[1], 0)).getsockname()[1])' "$head")
    export RAY_ADDRESS=$head:$port

    # Each node takes the CPUs and GPUs that SLURM gave it. SLURM ends the other nodes when this script ends.
    node=(python -m lpigd_dist.workers.ray_node)
    "${node[@]}" --head --node-ip-address="$head" --port="$port" --include-dashboard=false >/dev/null &
    head_pid=$!
    trap 'kill "$head_pid" 2>/dev/null && wait "$head_pid" || true' EXIT
    if ((SLURM_JOB_NUM_NODES > 1)); then
        others=$((SLURM_JOB_NUM_NODES - 1))
        srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --export=ALL \
            --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --no-kill --wait=0 \
            "${node[@]}" --address="$RAY_ADDRESS" >/dev/null &
    fi

    # A fit sizes its rounds for the workers that it has at its first start.
    python -c 'import sys
from lpigd_dist.workers.ray_cluster import await_nodes
print(f"Ray has {await_nodes(int(sys.argv[1]))} of {sys.argv[1]} nodes.", file=sys.stderr)' "$SLURM_JOB_NUM_NODES"
}

# A fit that names another place needs no Ray, but keeps the settings for MPI and the requeueing.
if [[ ! " $* " =~ \ --on[\ =](local|inline|grpc) ]]; then
    start_ray
    options=(--on ray "${options[@]}")
fi
if $out_of_time; then
    echo "The time limit leaves no time to fit. Raise --time." >&2
    exit 2
fi

lpigd fit "${options[@]}" &
fit_pid=$!
trap 'out_of_time=true; kill "$fit_pid" 2>/dev/null || true' USR1
trap 'kill "$fit_pid" 2>/dev/null || true' TERM
# A trapped signal ends a wait early, so wait until the fit has gone, and then ask for its status.
while kill -0 "$fit_pid" 2>/dev/null; do wait "$fit_pid" || true; done
status=0
wait "$fit_pid" || status=$?

if $out_of_time && ((status >= 128 && restarts < most_restarts)); then
    echo "The time limit is near. Requeueing, to resume from the journal." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
