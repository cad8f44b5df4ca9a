"""deploy/slurm/serve.sbatch, on a real SLURM."""

import stat

from calls import GATEWAY, Caller, assert_embeds, assert_gateway_embeds, assert_recovers
from harness import wait_for
from slurm import start_slurm, submit


def test_serves_text_mends_itself_and_drains_before_the_limit(
    new_host, environment, prefix, minilm, expected, tool, tmp_path
):
    host, env = start_slurm(new_host, environment, tmp_path)
    settings = GATEWAY | {"RINGATTN_MODEL": str(minilm)}
    job, output = submit(host, env | settings, prefix, "--ntasks-per-node=3")
    try:
        token_file = tmp_path / output.expect(r"Clients need --token-file (\S+)\n")[1]
        assert stat.S_IMODE(token_file.stat().st_mode) == 0o600
        output.expect("ringattn is at node:50051,")
        output.expect("is up: 3 of 3 ranks")
        caller = Caller(host, "127.0.0.2:50051", token_file)
        assert_embeds(caller.encode(3), expected, 3)
        assert_recovers(caller, output, host, host, 3)
        assert_embeds(caller.encode(3), expected, 3)
        assert_gateway_embeds(host, tool, expected, token_file.read_text())
        assert "nothing reads" not in output.text()

        host.run("scontrol", "update", f"JobId={job}", "TimeLimit=2", env=env)
        output.expect("coordinator: stopping")

        def final_state():
            state = host.run("squeue", "--noheader", "--states=all", "--format=%T", env=env).strip()
            return state not in ("RUNNING", "COMPLETING") and state

        assert wait_for(final_state, "the job's end") == "COMPLETED"
    finally:
        print(output.text())
