# npm and pnpm install, husky runs the tests at a commit, and Chromium loads a page from a dev server.

prepare() {
    git init -q
    echo node_modules >.gitignore
    echo '{"name": "site", "type": "module", "scripts": {"test": "node --test --test-reporter=dot"}}' >package.json
    echo 'import test from "node:test"; test("adds", () => {});' >a.test.js
    cat >serve.js <<'END'
import { watch } from "node:fs";
import { readFile, writeFile } from "node:fs/promises";
import { createServer } from "node:http";
const server = createServer(async (_, response) => response.end(await readFile("page/index.html")));
watch("page", () => writeFile("reloaded", ""));
server.listen(0, "127.0.0.1", () => writeFile("port", `${server.address().port}`));
END
    mkdir page .husky part
    echo 'npm test --silent' >.husky/pre-commit
    echo '{}' >part/package.json
    cp "$TOOLS"/husky-*.tgz husky.tgz
    npm install --offline --no-audit --silent --save-dev ./husky.tgz
    npx husky
}

task() {
    npm ci --offline --no-audit --silent
    (cd part && "$TOOLS/pnpm-10/bin/pnpm" add --offline --silent ../husky.tgz && ls node_modules)
    git add .
    git commit -qm First 2>&1
    node serve.js &
    until [ -s port ]; do sleep 0.02; done
    echo '<body><script>document.write("sum " + 6 * 7)</script>' >page/index.html
    until [ -e reloaded ]; do sleep 0.02; done
    [ "$(id -u)" != 0 ] || as_root=--no-sandbox
    chromium --headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-component-update --disable-sync --no-proxy-server '--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
        ${as_root-} --user-data-dir="$(mktemp -d)" --dump-dom "http://127.0.0.1:$(cat port)" 2>/dev/null | grep -o 'sum 42'
    kill $!
}
