// The plugin that makes each of OpenCode's tool calls a step.

import { ask } from "./hook.ts";

interface Call {
  tool: string;
  sessionID: string;
  callID: string;
}

interface Event {
  properties?: { part?: Call & { state?: { status?: string } } };
}

interface Hooks {
  "tool.execute.before": (call: Call, output: { args: unknown }) => Promise<void>;
  "tool.execute.after": (call: Call, result?: { output?: string }) => Promise<void>;
  event: (input: { event: Event }) => Promise<void>;
}

export async function Sandkeep({ directory }: { directory: string }): Promise<Hooks> {
  const about = (call: Call): { tool_name: string; tool_use_id: string; cwd: string } => ({
    tool_name: call.tool,
    tool_use_id: `${call.sessionID}/${call.callID}`,
    cwd: directory,
  });
  await ask({ hook_event_name: "SessionStart" });
  return {
    async "tool.execute.before"(call: Call, { args }: { args: unknown }): Promise<void> {
      const reply = await ask({ hook_event_name: "PreToolUse", tool_input: args, ...about(call) });
      if (reply.permissionDecisionReason !== undefined) throw new Error(reply.permissionDecisionReason);
    },
    async "tool.execute.after"(call: Call, result?: { output?: string }): Promise<void> {
      const note = (await ask({ hook_event_name: "PostToolUse", ...about(call) })).additionalContext;
      if (note !== undefined && result?.output !== undefined) result.output += `\n\n${note}`;
    },
    // No hook follows a call that fails.
    async event({ event }: { event: Event }): Promise<void> {
      const part = event.properties?.part;
      if (part?.state?.status === "error") await ask({ hook_event_name: "PostToolUseFailure", ...about(part) });
    },
  };
}
