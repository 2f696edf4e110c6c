"""Random work, and the model of what it must have left in each workspace."""

import collections
import threading

from rig import Library

NAMES = ["a", "b", "c"]
DISK_FULL = 99
# After these errors a command may have run. After any other it must not have.
AMBIGUOUS = {"killed", "lost"}


class Model:
    def __init__(self):
        self.lock = threading.Lock()
        # For each sandbox, how often each token may stand in its log; and the files that were acknowledged.
        self.tokens = {name: {} for name in NAMES}
        self.files = {name: {} for name in NAMES}
        self.counts, self.errors, self.faults = collections.Counter(), collections.Counter(), []

    def acknowledged(self, name):
        with self.lock:
            return {token for token, allowed in self.tokens[name].items() if allowed == {1}}

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    def verify(self, name, workspace):
        seen = collections.Counter(path.name.split(".")[0] for path in (workspace / "log").iterdir())
        for token, allowed in self.tokens[name].items():
            self.expect(
                seen[token] in allowed, f"{token} ran {seen[token]} times in {name}, and not {allowed}"
            )
        for file, text in self.files[name].items():
            self.expect(
                (workspace / file).is_file() and (workspace / file).read_text() == text, f"{name} lost {file}"
            )


class Worker:
    def __init__(self, number, rig, model, chance):
        self.number, self.rig, self.model, self.chance = number, rig, model, chance
        self.library, self.serial = Library(rig), 0

    def step(self):
        self.serial += 1
        weights = {
            self.command: 10,
            self.put: 3,
            self.create: 4,
            self.run: 3,
            self.stop: 1,
            self.sweep: 1,
            self.checkpoint: 1,
        }
        (operation,) = self.chance.choices(list(weights), list(weights.values()))
        result = operation(self.chance.choice(NAMES), f"w{self.number}n{self.serial}")
        with self.model.lock:
            self.model.counts[operation.__name__] += 1
            if "code" in result:
                self.model.errors[result["code"]] += 1
        self.model.expect(
            "code" not in result or result["code"] != "not_found" or operation == self.checkpoint, f"{result}"
        )

    def check_status(self, result, status, token):
        """Returns whether the command ran to its end."""
        if "code" in result or result["cut_off"] or result["cancelled"] or result["exit_code"] == DISK_FULL:
            return False
        self.model.expect(
            (result["exit_code"], result["stdout"]) == (status, token), f"{token} exited {status}: {result}"
        )
        return True

    def command(self, name, token):
        status, pause = self.chance.randrange(90), self.chance.choice([0, 0, 0, 0.3])
        script = f"mktemp log/{token}.XXXXXX >/dev/null || exit {DISK_FULL}"
        script += f"; sleep {pause}; printf {token}; exit {status}"
        result = self.chance.choice(
            [
                lambda: self.rig.cli("exec", name, script),
                lambda: self.rig.http("POST", f"/v1/sandboxes/{name}/exec", {"command": script}),
                lambda: self.library.exec(name, script),
            ]
        )()
        never_ran = "code" in result and result["code"] not in AMBIGUOUS
        allowed = {1} if self.check_status(result, status, token) else {0} if never_ran else {0, 1}
        with self.model.lock:
            self.model.tokens[name][token] = allowed
        return result

    def put(self, name, token):
        result = self.rig.http("PUT", f"/v1/sandboxes/{name}/files?path=files/{token}", token.encode())
        if "code" not in result:
            self.model.files[name][f"files/{token}"] = token
        return result

    def create(self, name, _):
        options = {"runtime": "bash", "grace": "1s", "memory": f"{self.chance.randrange(64, 128)}m"}
        options["shm"] = self.chance.choice(["8m", "8m", "9m"])
        verb, force = self.chance.choice(["create", "update"]), self.chance.random() < 0.3
        if self.chance.random() < 0.5:
            return self.rig.cli(
                verb, name, *[f"--{key}={value}" for key, value in options.items()], *["--force"] * force
            )
        return self.rig.http(
            "PUT" if verb == "create" else "PATCH",
            f"/v1/sandboxes/{name}?force={str(force).lower()}",
            options,
        )

    def run(self, _, token):
        status = self.chance.randrange(90)
        script = f"ls -A; touch left; printf {token}; exit {status}"
        if self.chance.random() < 0.5:
            result = self.rig.cli("run", "--runtime=bash", "-e", script)
        else:
            result = self.rig.http("POST", "/v1/run", {"code": script, "language": "bash"})
        self.check_status(result, status, token)
        return result

    def stop(self, name, _):
        return self.rig.cli("stop", name)

    def sweep(self, _name, _token):
        return self.rig.cli("sweep")

    def checkpoint(self, name, _):
        tag, before = f"copy{self.number}", self.model.acknowledged(name)
        for words in [("checkpoint", "create", name, tag), ("create", tag, "--from", tag, "--replace")]:
            if "code" in (result := self.rig.cli(*words)):
                return result
        copied = {
            path.name.split(".")[0]
            for path in (self.rig.home / "sandboxes" / tag / "workspace/log").iterdir()
        }
        self.model.expect(before <= copied, f"a checkpoint of {name} lacks {before - copied}")
        return result
