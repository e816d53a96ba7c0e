"""The OpenAI Agents SDK with its E2B sandbox, as it comes, and a scripted model."""

import asyncio
import os

from agents import RunConfig, Runner
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call
from e2b import Sandbox
from sandkeep import Sandkeep


def test_its_edit_of_a_repository_is_shown_and_undone(user):
    os.environ["E2B_API_KEY"] = user.token
    edit = function_call(
        "exec_command",
        {"cmd": "sed -i s/-/+/ repo/add.py && git -C repo status -s"},
        call_id="1",
    )
    model = ScriptedModel([[edit], [assistant_message("Fixed.")]])
    agent = SandboxAgent(name="fixer", model=model, capabilities=[Shell()])

    async def work():
        manifest = Manifest(
            entries={"repo/add.py": File(content=b"def add(a, b):\n    return a - b\n")}
        )
        session = await E2BSandboxClient().create(
            manifest=manifest, options=E2BSandboxClientOptions(sandbox_type="e2b")
        )
        await session.start()
        assert (
            await session.exec(
                "cd repo && git init -q && git add . && git -c user.name=A -c user.email=a@b.test commit -qm First"
            )
        ).ok()
        config = RunConfig(
            sandbox=SandboxRunConfig(session=session), tracing_disabled=True
        )
        assert (
            await Runner.run(agent, "Fix add.", run_config=config)
        ).final_output == "Fixed."
        return session.state.sandbox_id

    sandbox = Sandbox.connect(asyncio.run(work()))
    assert "M add.py" in str(model.last_call.input)
    history = Sandkeep(sandbox)
    assert "-    return a - b\n+    return a + b\n" in history.diff()["patch"]
    history.undo()
    assert (
        sandbox.commands.run("git -C repo status -s; tail -n 1 repo/add.py").stdout
        == "    return a - b\n"
    )
