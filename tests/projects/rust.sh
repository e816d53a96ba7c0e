# Cargo builds, tests and installs a program with a library and a build script.

prepare() {
    cargo init -q --name greeter --vcs git
    cargo new -q --lib words
    cargo add -q --offline --path words
    echo 'fn main() { std::fs::write(std::env::var("OUT_DIR").unwrap() + "/name", "world").unwrap() }' >build.rs
    echo 'fn main() { println!("{} {}", words::add(40, 2), include_str!(concat!(env!("OUT_DIR"), "/name"))) }' >src/main.rs
}

task() {
    cargo test -q --offline -p words --lib | grep -o 'ok. 1 passed'
    cargo install -q --offline --debug --path .
    greeter | tee said
}
