# uv installs an editable package and pytest, and pre-commit checks the commit.

prepare() {
    git init -q
    uv init -q --offline --no-workspace --lib --name shapes --python /usr/bin/python3 .
    echo __pycache__ >.gitignore
    mkdir tests
    cat >tests/test_hello.py <<'END'
import subprocess, pytest, shapes

@pytest.mark.parametrize("number", range(50))
def test_hello(tmp_path, number):
    (tmp_path / "said").write_text(shapes.hello())
    assert subprocess.check_output(["cat", "said"], cwd=tmp_path) == b"Hello from shapes!"
END
    echo 'repos: [{repo: local, hooks: [{id: a, name: compiles, entry: python3 -m py_compile, language: system, types: [python]}]}]' \
        >.pre-commit-config.yaml
    pre-commit install
}

task() {
    export UV_OFFLINE=1 UV_FIND_LINKS=$TOOLS/wheels
    uv add -q --dev --no-index pytest
    uv run -q --no-index pytest -q | grep -o '^[0-9]* passed'
    git add .
    git commit -qm First 2>&1
    git ls-files
}
