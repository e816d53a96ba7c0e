/* Tries one thing that no shell can, on a target that the test has made. Status 0: it worked. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <fcntl.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/ptrace.h>
#include <sys/shm.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* A leading @ means an abstract name. With `serves`, it listens until its stdin ends. */
static int unix_socket(const char *name, int serves) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, name, sizeof address.sun_path - 1);
    if (name[0] == '@') address.sun_path[0] = 0;
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + strlen(name);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (!serves) return connect(fd, (struct sockaddr *)&address, size);
    if (bind(fd, (struct sockaddr *)&address, size) || listen(fd, 99)) return -1;
    puts("listening");
    fflush(stdout);
    return getchar() == EOF ? 0 : -1;
}

/* Sends stdin as it is to a port of loopback, and prints the start of the answer. */
static int exchange(const char *port) {
    struct sockaddr_in address = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}, {0}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&address, sizeof address)) return -1;
    char bytes[4096];
    ssize_t count = fread(bytes, 1, sizeof bytes, stdin);
    if (count == 0) return 0;
    if (write(fd, bytes, count) != count || recv(fd, bytes, 12, MSG_WAITALL) != 12) return -1;
    return printf("%.3s\n", bytes + 9) < 0;
}

static int type(const char *text) {
    for (; *text; text++)
        if (ioctl(0, TIOCSTI, text)) return -1;
    return 0;
}

/* Writes A through a mapping, and B once the file `go` exists. Then it waits for its stdin's end. */
static int map(const char *path) {
    int fd = open(path, O_RDWR);
    char *view = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (view == MAP_FAILED || close(fd)) return -1;
    *view = 'A';
    dprintf(1, "first\n");
    while (access("go", F_OK)) usleep(1000);
    *view = 'B';
    dprintf(1, "second\n");
    return getchar() == EOF ? 0 : -1;
}

/* As any user may, in namespaces of their own. */
static int cover(const char *path) {
    return unshare(CLONE_NEWUSER | CLONE_NEWNS) || mount("probe", path, "tmpfs", 0, NULL);
}

/* With every capability in a user namespace, and so refused only by the filter. */
static int nest(void) {
    return unshare(CLONE_NEWUSER) || unshare(CLONE_NEWUTS) || setns(open("/proc/self/ns/uts", O_RDONLY), 0);
}

/* Makes a System V segment, and removes it when its stdin ends. */
static int share(void) {
    int id = shmget(IPC_PRIVATE, 1, 0600);
    dprintf(1, "segment %d is shared\n", id);
    return getchar() == EOF ? shmctl(id, IPC_RMID, NULL) : -1;
}

static int attempt(const char *what, const char *target) {
    if (!strcmp(what, "listen")) return unix_socket(target, 1);
    if (!strcmp(what, "connect")) return unix_socket(target, 0);
    if (!strcmp(what, "send")) return exchange(target);
    if (!strcmp(what, "trace")) return ptrace(PTRACE_SEIZE, atoi(target), NULL, NULL);
    if (!strcmp(what, "type")) return type(target);
    if (!strcmp(what, "map")) return map(target);
    if (!strcmp(what, "cover")) return cover(target);
    if (!strcmp(what, "unmount")) return umount2(target, MNT_DETACH);
    if (!strcmp(what, "truncate")) return truncate(target, 0);
    if (!strcmp(what, "nest")) return nest();
    if (!strcmp(what, "share")) return share();
    if (!strcmp(what, "attach")) return shmat(atoi(target), NULL, SHM_RDONLY) == (void *)-1;
    if (!strcmp(what, "netlink")) return socket(AF_NETLINK, SOCK_RAW, atoi(target)) < 0;
    abort();
}

int main(int count, char **words) {
    if (count != 3) abort();
    if (attempt(words[1], words[2]) == 0) return 0;
    perror(words[1]);
    return 1;
}
