# make builds an archive and a program in parallel, and again after an edit.

prepare() {
    for number in $(seq 20); do
        printf '#include <stdio.h>\n#include <stdlib.h>\nint f%s(void) { return atoi("%s"); }\n' $number $number >part$number.c
    done
    printf '#include <stdio.h>\nint f7(void);\nint main(void) { printf("%%d\\n", 6 * f7()); }\n' >main.c
    printf 'CFLAGS = -O2\nmain: main.o parts.a\nparts.a: $(patsubst %%.c,%%.o,$(wildcard part*.c))\n\tar rcs $@ $^\n' >Makefile
}

task() {
    make -sj2
    ./main
    sed -i 's/"7"/"8"/' part7.c
    make | grep -c part7.c
    ./main
}
