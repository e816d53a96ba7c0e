// The extension that makes each of Pi's tool calls a step.

import { ask } from "./hook.ts";

interface Call {
  toolName: string;
  toolCallId: string;
  input: unknown;
}

interface Result extends Call {
  content: unknown[];
}

type Handler<Event, Reply> = (event: Event, context: { cwd: string }) => Promise<Reply | undefined>;

interface Pi {
  on(name: "tool_call", handler: Handler<Call, { block: true; reason: string }>): void;
  on(name: "tool_result", handler: Handler<Result, { content: unknown[] }>): void;
}

export default async function sandkeep(pi: Pi): Promise<void> {
  pi.on("tool_call", async (call: Call, { cwd }: { cwd: string }) => {
    const about = { tool_name: call.toolName, tool_use_id: call.toolCallId, tool_input: call.input, cwd };
    const reason = (await ask({ hook_event_name: "PreToolUse", ...about })).permissionDecisionReason;
    return reason === undefined ? undefined : { block: true, reason };
  });
  pi.on("tool_result", async (result: Result) => {
    const about = { tool_name: result.toolName, tool_use_id: result.toolCallId };
    const text = (await ask({ hook_event_name: "PostToolUse", ...about })).additionalContext;
    return text === undefined ? undefined : { content: [...result.content, { type: "text", text }] };
  });
  await ask({ hook_event_name: "SessionStart" });
}
