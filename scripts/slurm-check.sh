#!/usr/bin/env bash
# Start a private Slurm on loopback, run a tiny pipeline through profiles/slurm, and stop it again.
# Its source is read by several jobs. Its run outlasts a two-minute time limit, so it ends only if a retry resumes it.
#
#     scripts/slurm-check.sh [NODES]
#
# NODES is 1 unless given. With 2, this machine plays both nodes, and the run spans them.
# It needs root, Debian's slurm-wlm and munge, and lehr with its `slurm` extra on the PATH. It takes a few minutes.
set -euo pipefail

nodes=${1:-1}
for tool in munged mungekey slurmctld slurmd sbatch snakemake; do
    command -v "$tool" >/dev/null || { echo "$tool is missing. Run: apt-get install slurm-wlm munge" >&2; exit 1; }
done
[ "$(id -u)" = 0 ] || { echo "slurmd needs root." >&2; exit 1; }

home=$(mktemp -d)
chmod 755 "$home"
daemons=()
stop() {
    status=$?
    [ "$status" = 0 ] || tail -n 20 "$home"/*.log >&2
    timeout 10 scancel --user=root 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    wait
    [ "$status" = 0 ] && rm -rf "$home" || echo "FAILED. Its files are in $home" >&2
}
export SLURM_CONF=$home/slurm.conf
trap stop EXIT

read -r port node_ports < <(python - "$nodes" <<'PYTHON'
import socket, sys
print(*[each.getsockname()[1] for each in [socket.create_server(("127.0.0.1", 0)) for _ in range(int(sys.argv[1]) + 1)]])
PYTHON
)
cat > "$SLURM_CONF" <<CONF
ClusterName=lehr
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool-%n
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MinJobAge=600
ReturnToService=2
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
index=0
for each in $node_ports; do
    index=$((index + 1))
    echo "NodeName=n$index NodeHostname=localhost NodeAddr=127.0.0.1 Port=$each CPUs=2 RealMemory=16000" >> "$SLURM_CONF"
done

# With NoInAddrAny, the daemons listen at the address of the machine's name. In a namespace of its own, that is
# localhost. Without one, the name itself must lead to loopback.
on_loopback=()
if unshare --uts true 2>/dev/null; then
    on_loopback=(unshare --uts sh -c 'hostname localhost && exec "$@"' -)
elif ! getent ahostsv4 "$(hostname)" | grep -q '^127\.'; then
    echo "Slurm would listen beyond loopback: $(hostname) is no loopback name, and unshare --uts is not permitted." >&2
    exit 1
fi

# Inside a job, the plugin drops SLURM_CONF before it calls srun, which would then look for another cluster.
mkdir "$home/state" "$home/bin"
printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$SLURM_CONF" "$(command -v srun)" > "$home/bin/srun"
chmod +x "$home/bin/srun"
export PATH=$home/bin:$PATH

mungekey --create --keyfile "$home/munge.key"
munged --foreground --key-file "$home/munge.key" --socket "$home/munge.socket" --pid-file "$home/munge.pid" \
    --seed-file "$home/munge.seed" > "$home/munged.log" 2>&1 &
daemons+=($!)
for _ in $(seq 50); do [ -S "$home/munge.socket" ] && break; sleep 0.1; done
"${on_loopback[@]}" slurmctld -D > "$home/slurmctld.log" 2>&1 &
daemons+=($!)
for index in $(seq "$nodes"); do
    mkdir "$home/spool-n$index"
    "${on_loopback[@]}" slurmd -D -N "n$index" > "$home/slurmd-$index.log" 2>&1 &
    daemons+=($!)
done
idle() { [ "$(sinfo --noheader --states=idle --format=%D 2>/dev/null)" = "$nodes" ]; }
for _ in $(seq 30); do idle && break; sleep 1; done
idle || { echo "Slurm did not start." >&2; exit 1; }

python -m lehr init "$home/project" > /dev/null
cd "$home/project"
# In its first job, the run sleeps through each step, so that it meets its time limit on any machine.
mkdir slow
cat > slow/sitecustomize.py <<'PYTHON'
import os, pathlib, time
from lehr.train.step import Stepper
def slow_step(*arguments, step=Stepper.step):
    pathlib.Path("slow", "job-" + os.environ["SLURM_JOB_ID"]).touch()
    time.sleep(2 * (len(list(pathlib.Path("slow").glob("job-*"))) == 1))
    return step(*arguments)
Stepper.step = slow_step
PYTHON
python - <<'PYTHON'
import json, pathlib, random
pathlib.Path("data").mkdir(exist_ok=True)
words, draw = [f"w{number}" for number in range(5000)], random.Random(0)
rows = (json.dumps({"text": " ".join(draw.choices(words, k=200))}) + "\n" for _ in range(32_000))
pathlib.Path("data/large.jsonl").write_text("".join(rows))
PYTHON
cat > params.yaml <<PARAMS
runtime: {devices: 1, threads: 1, memory: 2GB}
sources:
  large: {path: data, validation: 0.002, job_bytes: 20MB}
tokenizers:
  bytes: {kind: bytes}
runs:
  tiny:
    model: {layers: 1, width: 32, heads: 1, context: 32}
    tokens: 12800
    batch_tokens: 128
    runtime: {time: 2, nodes: $nodes, environment: {PYTHONPATH: "$PWD/slow:${PYTHONPATH:-}"}}
PARAMS
snakemake --profile profiles/slurm --cores 2 --slurm-init-seconds-before-status-checks 3 \
    --seconds-between-status-checks 3 --slurm-status-command squeue --latency-wait 5 --retries 2

squeue --states=all --format="%i %T %D %l %m %k"
squeue --states=TIMEOUT --noheader | grep -q . || { echo "No job met its time limit." >&2; exit 1; }
! squeue --states=all --format=%l | grep -q UNLIMITED || { echo "A job asked for no time limit." >&2; exit 1; }
grep -rh "resuming from step" logs .snakemake/slurm_logs || { echo "No retry resumed." >&2; exit 1; }
python - "$nodes" <<'PYTHON'
import json, sys
assert [json.loads(row)["step"] for row in open("results/models/tiny/train.jsonl")] == list(range(1, 101))
assert json.load(open("results/models/tiny/manifest.json"))["facts"]["runtime"]["ranks"] == int(sys.argv[1])
PYTHON
test -s results/manifest.json
[ "$(ls logs/sources/large.read-* | wc -l)" -gt 1 ] || { echo "One job read all of the source." >&2; exit 1; }
echo "The pipeline ran through Slurm, several jobs read its source, and the run went on after its time limit."
