/* The process that answers one SQL query. SQLite cannot be interrupted inside a function, and its
 * limit on memory is a whole process's, so a query has a process to itself, which can be killed.
 * That is ckptd again, started under this name. */
#pragma once

#define QUERY_PROGRAM_NAME "ckptd-query"
#define QUERY_S_MAX 30

/* Standard input is a socket. It brings the SELECT, a NUL and a snapshot's image up to its end, and
 * takes the JSON of {columns, rows} or of an error. Gives the exit status. */
int query_main(void);
