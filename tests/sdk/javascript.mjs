// E2B's JavaScript SDK, at the gateway that its variables name.
import assert from "node:assert/strict";
import { Sandbox } from "e2b";

const sandbox = await Sandbox.create({ envs: { GIVEN: "yes" }, metadata: { job: "a b" } });
const listed = await Sandbox.list({ query: { metadata: { job: "a b" } } }).nextItems();
assert.deepEqual(listed.map((one) => one.sandboxId), [sandbox.sandboxId]);
assert.equal((await sandbox.commands.run("echo $GIVEN")).stdout, "yes\n");
await assert.rejects(sandbox.commands.run("exit 3"), { exitCode: 3 });

const cat = await sandbox.commands.run("head -n 1", { background: true, stdin: true });
await sandbox.commands.sendStdin(cat.pid, "line\n");
assert.equal((await cat.wait()).stdout, "line\n");

let shown = "";
const terminal = await sandbox.pty.create({ cols: 91, rows: 17, onData: (data) => (shown += Buffer.from(data)) });
await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /17 91/);

let onEvent;
const event = new Promise((resolve) => (onEvent = resolve));
const watcher = await sandbox.files.watchDir(".", onEvent);
await sandbox.files.write([{ path: "a/one", data: "1" }, { path: "a/two", data: "2" }]);
assert.equal((await event).name, "a");
await watcher.stop();
assert.deepEqual((await sandbox.files.list("a")).map((one) => one.name), ["one", "two"]);

const copy = await Sandbox.create((await sandbox.createSnapshot()).snapshotId);
assert.ok(await sandbox.pause());
assert.equal(await (await Sandbox.connect(sandbox.sandboxId)).files.read("a/two"), await copy.files.read("a/two"));
await sandbox.kill();
assert.equal(await sandbox.isRunning(), false);
