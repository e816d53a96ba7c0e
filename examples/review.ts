// Runs a command in a new sandbox, prints what it changed, and undoes that.
//
//   npm install e2b openapi-fetch openapi-typescript tsx
//   npx openapi-typescript "$E2B_API_URL/openapi.json" --output sandkeep.d.ts
//   npx tsx review.ts 'echo hello > greeting'

import { Sandbox } from "e2b";
import createClient from "openapi-fetch";

import type { paths } from "./sandkeep.d.ts";

async function review(command: string): Promise<void> {
  const sandkeep = createClient<paths>({
    baseUrl: process.env.E2B_API_URL,
    headers: { authorization: `Bearer ${process.env.E2B_API_KEY}` },
  });
  const sandbox = await Sandbox.create();
  const params = { path: { id: sandbox.sandboxId } };
  try {
    await sandbox.commands.run(command);
    const diff = await sandkeep.GET("/sandkeep/v1/sandboxes/{id}/diff", { params });
    console.log(diff.data?.patch ?? diff.error?.message);
    const undo = await sandkeep.POST("/sandkeep/v1/sandboxes/{id}/undo", { params, body: {} });
    console.log(undo.data?.files.map((file) => `${file.status} ${file.path}`).join("\n") ?? undo.error?.message);
  } finally {
    await sandbox.kill();
  }
}

void review(process.argv[2]);
