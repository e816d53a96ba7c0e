# psql migrates and fills a database in the host's PostgreSQL, at $PGPORT.

prepare() {
    printf '%s\n' 'create table sizes (n int);' '\copy sizes from rows.csv' >migrate.sql
    seq 1000 >rows.csv
}

task() {
    export PGHOST=localhost PGUSER=tester PGDATABASE=postgres
    psql -qf migrate.sql
    pg_dump --table sizes >dump.sql
    psql -Atc 'select sum(n) from sizes' -c 'drop table sizes'
    grep -c '^[0-9]' dump.sql
}
