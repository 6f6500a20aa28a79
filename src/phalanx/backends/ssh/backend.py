"""Each host runs a controller for the launch, and the controllers share out its nodes among themselves."""

import contextlib
import re
import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from phalanx.backends import handle, preflight
from phalanx.backends.base import (
    Backend,
    BackendConfig,
    Plan,
    Pool,
    Rejected,
    Say,
    SchedulerStatus,
    StartCondition,
    clients_copy,
    scheduler_failure,
)
from phalanx.backends.ssh import inventory, status
from phalanx.backends.ssh.controller import files
from phalanx.backends.ssh.hosts import AnyHost, ask_each, connect_all
from phalanx.backends.ssh.inventory import Inventory
from phalanx.backends.ssh.options import SshSettings
from phalanx.errors import PhalanxError
from phalanx.job.declaration import declared
from phalanx.record.files import Json
from phalanx.record.folder import Launch
from phalanx.record.job import Job
from phalanx.record.outcome import Outcome
from phalanx.record.words import counted
from phalanx.remote import server
from phalanx.remote.host import Answer, Host, LinkDown
from phalanx.remote.mirror import Part
from phalanx.storage import runtime

if TYPE_CHECKING:
    from phalanx.job.spec import JobSpec

MOST_HOSTS = 64
_RESTART_EVERY = 20.0
_HOW_TO_SHARE = (
    "Give --run-root a folder that all hosts have at the same path, such as a shared home or the provider's network "
    "file system. If there is none, export one host's folder by NFS and mount it on the others: "
    "docs/how-to/ssh.md shows how."
)
_WITHOUT_PASSWORD = "It must need no password: `ssh-copy-id` sets that up."


class SshBackend(Backend):
    is_elastic = True
    options = tuple(declared(SshSettings))

    @classmethod
    def locate(cls, place: BackendConfig, storage: str | None, defaults: Json) -> tuple[BackendConfig, str | None]:
        given = dict(place.settings).get("hosts")
        if given and place.host:
            raise PhalanxError("Name all hosts in --hosts, and remove --host.")
        aliases = [each for each in re.split(r"[,\s]+", given or place.host or "") if each]
        if not 0 < len(aliases) <= MOST_HOSTS:
            raise PhalanxError(f"Name 1 to {MOST_HOSTS} hosts, as in --hosts a,b. Each is what you type after `ssh`.")
        for alias in aliases:
            if not re.fullmatch(r"\w[\w.@:%+/-]*", alias):
                raise PhalanxError(f"{alias!r} is not a host. List each by its name; options go in ~/.ssh/config.")
            if aliases.count(alias) > 1:
                raise PhalanxError(f"--hosts names {alias} twice. A host is one node, with any number of ranks.")
        if len(aliases) > 1 and not place.run_root:
            raise PhalanxError(f"Several hosts need a folder that they share. {_HOW_TO_SHARE}")
        if len(aliases) > 1:  # The usual place is in the home folder, which they may not share.
            storage = storage or f"{place.run_root}/storage"
        return place._replace(host=aliases[0], settings=(("hosts", ",".join(aliases)),)), storage

    def __init__(self, place: BackendConfig) -> None:
        super().__init__(place)
        if not place.settings:
            raise PhalanxError("Save the hosts first: `phalanx target add NAME --backend ssh --hosts A,B`.")
        self._hosts = connect_all(dict(place.settings)["hosts"].split(","))
        self.most_nodes = len(self._hosts)
        if len(self._hosts) > 1:
            self.host = AnyHost(list(self._hosts.values()), str(place.run_root))
        self._reports = status.Reports(self.host)

    def pools(self) -> list[Pool]:
        found, outages = ask_each(list(self._hosts.values()), inventory.take, enough=1)
        if not found:
            raise LinkDown(self._explain(outages))
        pools = {
            alias: Pool(alias, False, 1, int(has.gpus == has.free_gpus), has.gpus, has.free_gpus, list(has.gpu_types))
            for alias, has in found.items()
        }
        return [pools.get(alias) or Pool(f"{alias} (no answer)", False, 1, 0, 0, 0) for alias in self._hosts]

    def default_gpus_per_node(self, keys: Json) -> int:
        return min((pool.gpus for pool in self.pools() if pool.gpus), default=0)

    def plan(self, spec: "JobSpec", job: Job, launch: Launch, dry_run: bool) -> Plan:
        if job.fewest_nodes > len(self._hosts):
            raise PhalanxError(
                f"The job needs {counted(job.fewest_nodes, 'node')}, and the target has "
                f"{counted(len(self._hosts), 'host')}. Lower --nodes; --procs-per-node puts more ranks on a host."
            )
        if re.search(r"[%\\]", str(launch.path)):
            raise PhalanxError(f"cron cannot name {launch.run.path.parent}. Choose a --run-root without % or \\.")
        warnings = spec.without_use_for([*spec.keys_of_other_backends("ssh"), "memory"], "A plain host")
        found, outages = self._look_at_hosts(job, warnings)
        if is_unchecked := len(found) < job.fewest_nodes:
            if not dry_run:
                raise LinkDown(self._explain(outages))
            warnings.append(f"nothing was checked against the hosts. {self._explain(outages)}")
        elif outages:
            warnings.append(f"the run does without {', '.join(outages)}. {self._explain(outages)}")
        have = {alias: has for alias, (has, _) in found.items()}
        asked = spec.model_copy(update={"gpus_per_node": inventory.gpus_for_each_node(spec, have)})
        procs, gpus = asked.ranks_and_gpus(warnings)
        job = replace(job, procs_per_node=procs, gpus_per_node=gpus, cpu=spec.cpu or spec.gpus_per_node == 0)
        if is_unchecked:
            chosen = [files.PlannedHost(alias, self.place.python or "python3") for alias in self._hosts]
        else:
            chosen = [files.PlannedHost(each, found[each][1]) for each in inventory.fitting(job, spec.gpu_type, have)]
            first = self._hosts[chosen[0].alias]
            job = preflight.with_container_tool(first, job, launch, ("podman", "docker", "apptainer", "singularity"))
            if no_cron := [each.alias for each in chosen if not have[each.alias].has_cron]:
                warnings.append(
                    f"cron does not run on {', '.join(no_cron)}. After a reboot, such a host rejoins only once a "
                    "command looks at the run, as `phalanx status` does"
                )
        if len(chosen) < job.agent_count:
            warnings.append(
                f"only {counted(len(chosen), 'host')} can take this job, and it could use {job.agent_count}"
            )
        job = files.with_hosts(job, chosen)
        starts = [["ssh", alias, *command] for alias, command in files.start_commands(launch, job).items()]
        return Plan(launch, job, starts[0], starts, warnings, python=chosen[0].python)

    def stage(self, plan: Plan, draft: Launch, say: Say) -> None:
        runtime.copy_folder(Path(files.__file__).parent, files.program_dir(draft))
        super().stage(plan, draft, say)
        shutil.rmtree(files.program_dir(draft))

    def make_ready(self, plan: Plan, say: Say) -> None:
        planned = files.hosts_of(plan.job)
        hosts = [self._hosts[each.alias] for each in planned]
        lacking, _ = ask_each(hosts, lambda host: host.call(server.absent, [str(plan.launch.request_file)]))
        if apart := [alias for alias, is_absent in lacking.items() if is_absent]:
            root = plan.launch.run.path.parent
            raise Rejected(f"What {self.host.name} writes in {root} is not seen on {', '.join(apart)}. {_HOW_TO_SHARE}")
        if plan.job.image:
            pythons = {each.alias: each.python for each in planned}
            ask_each(hosts, lambda host: preflight.fetch_image(host, replace(plan, python=pythons[host.name]), say))
        if plan.job.requirements:
            preflight.build_environment(hosts[0], plan, say)

    def submit(self, plan: Plan, say: Say, turn: StartCondition) -> None:
        if not turn.held:
            with self._outcome_in_doubt(plan.launch):
                self._start(plan.launch, plan.job, say)

    def release(self, launch: Launch) -> None:
        self._start(self.on_nodes(launch), launch.job(), lambda text: None)

    def poll(self, launches: Sequence[Launch]) -> list[SchedulerStatus]:
        heard = self._reports.read(list(map(self.on_nodes, launches)))
        # Hosts that have left may have done so because of a result.
        self.refresh(
            [each.run for each, its in zip(launches, heard, strict=True) if not status.has_nodes(each, its)], Part.STATE
        )
        return list(map(status.of_launch, launches, heard))

    def clean_up(self, launch: Launch, status: SchedulerStatus, has_result: bool) -> None:
        """Start the controllers that are down. Where a host has no cron, nothing else would after its reboot."""
        if has_result or not status.found:
            return
        commands = files.start_commands(self.on_nodes(launch), launch.job())
        if status.is_abandoned and self.host.name in commands:
            # With no controller at work, nobody else could record that none can start.
            (answer,) = self._hosts[self.host.name].run(commands[self.host.name])
            if answer.code:
                self.record_result(launch, _failure_to_start(self.host.name, answer))
                return
        if _is_time_to_restart(launch):
            for alias in status.found:  # The host may well be down, so nothing waits for ssh.
                handle.start_detached(self._hosts[alias].terminal_command(commands[alias]))

    def exec_command(self, launch: Launch, node: int, command: Sequence[str]) -> list[str]:
        job, there = launch.job(), self.on_nodes(launch)
        (heard,) = self._reports.read([there])
        planned, live = files.hosts_of(job), status.at_work(heard, job.heartbeat_timeout)
        answering = [each for each in planned if each.alias == self.host.alias]
        alias, python = [*(planned[index] for index in live if live[index].node == node), *answering, *planned][0]
        return self._hosts[alias].terminal_command(there.runtime_command(python, "shell", str(node), *command))

    def _look_at_hosts(self, job: Job, warnings: list[str]) -> tuple[dict[str, tuple[Inventory, str]], dict[str, str]]:
        """Give each host's inventory and its Python for the agents, and the outages of the rest."""

        def look(host: Host) -> tuple[Inventory, str]:
            return inventory.take(host), preflight.find_python(host, job, self.place.python, warnings).path

        return ask_each(list(self._hosts.values()), look, enough=job.fewest_nodes)

    def _start(self, there: Launch, job: Job, say: Say) -> None:
        commands = files.start_commands(there, job)
        hosts = [self._hosts[alias] for alias in commands]
        answers, outages = ask_each(hosts, lambda host: host.run(commands[host.name])[0], enough=job.fewest_nodes)
        if not answers:
            raise LinkDown(self._explain(outages))
        failed = [alias for alias, answer in answers.items() if answer.code]
        if len(commands) - len(failed) < job.fewest_nodes:
            self.record_result(there, _failure_to_start(failed[0], answers[failed[0]]))
        elif failed:
            say(f"the controller did not start on {', '.join(failed)}: {answers[failed[0]].complaint}")

    def _explain(self, outages: dict[str, str]) -> str:
        text = " ".join(outages.values())
        return f"{text} {_WITHOUT_PASSWORD}" if "Permission denied" in text else text


def _failure_to_start(alias: str, answer: Answer) -> Outcome:
    last_line = answer.complaint.splitlines()[-1]
    return scheduler_failure(f"the controller did not start on {alias}: {last_line}", answer.complaint)


def _is_time_to_restart(launch: Launch) -> bool:
    """The mark is shared by all of this machine's commands, so that a host which is down is not flooded with logins."""
    mark = clients_copy(launch).path / "restarted"
    with contextlib.suppress(OSError):
        if abs(time.time() - mark.stat().st_mtime) < _RESTART_EVERY:
            return False
    with contextlib.suppress(OSError):
        mark.touch()
    return True
