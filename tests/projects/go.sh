# Go tests and builds a module of two packages.

prepare() {
    mkdir sum
    printf 'module example.test/adder\n\ngo 1.19\n' >go.mod
    echo 'package sum; func Of(a, b int) int { return a + b }' >sum/sum.go
    echo 'package sum; import "testing"; func TestOf(t *testing.T) { if Of(1, 2) != 3 { t.Fail() } }' >sum/sum_test.go
    echo 'package main; import ("fmt"; "example.test/adder/sum"); func main() { fmt.Println(sum.Of(40, 2)) }' >main.go
}

task() {
    export GOTOOLCHAIN=local GOPROXY=off GOFLAGS=-buildvcs=false
    gofmt -w .
    go test ./sum | cut -f1,2
    go build
    ./adder
}
