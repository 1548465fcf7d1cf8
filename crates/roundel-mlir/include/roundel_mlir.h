/* The runtime of MLIR's async dialect, as Roundel provides it. Every call is thread-safe, and none
 * needs any set-up. Misuse that can be detected is reported on standard error and changes nothing. */
#ifndef ROUNDEL_MLIR_H
#define ROUNDEL_MLIR_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct RoundelToken RoundelToken;
typedef struct RoundelValue RoundelValue;
typedef struct RoundelGroup RoundelGroup;
typedef void (*RoundelResume)(void *handle);

/* Count references to any of the three kinds. The count is positive. An object is freed at zero. */
void mlirAsyncRuntimeAddRef(void *object, int64_t count);
void mlirAsyncRuntimeDropRef(void *object, int64_t count);

/* A token or a value starts with two references: the caller's, and one that resolving it drops. */
RoundelToken *mlirAsyncRuntimeCreateToken(void);
RoundelValue *mlirAsyncRuntimeCreateValue(int64_t bytes);

/* A group starts with one reference. It completes when `size` tokens have been added and resolved. */
RoundelGroup *mlirAsyncRuntimeCreateGroup(int64_t size);

/* Returns the token's place in the group, from 0, or -1 if the group is full. */
int64_t mlirAsyncRuntimeAddTokenToGroup(RoundelToken *token, RoundelGroup *group);

/* Resolve a token or a value, once, and drop one reference. */
void mlirAsyncRuntimeEmplaceToken(RoundelToken *token);
void mlirAsyncRuntimeEmplaceValue(RoundelValue *value);
void mlirAsyncRuntimeSetTokenError(RoundelToken *token);
void mlirAsyncRuntimeSetValueError(RoundelValue *value);

/* These never block. A pending token or value has no error; a group has one once any member has. */
bool mlirAsyncRuntimeIsTokenError(RoundelToken *token);
bool mlirAsyncRuntimeIsValueError(RoundelValue *value);
bool mlirAsyncRuntimeIsGroupError(RoundelGroup *group);

/* Block until the object resolves, with an error or without. The caller may run the awaited task.
 * Inside a task that has outlasted a wait for it, as by resolving its token early, these may return
 * on another thread. */
void mlirAsyncRuntimeAwaitToken(RoundelToken *token);
void mlirAsyncRuntimeAwaitValue(RoundelValue *value);
void mlirAsyncRuntimeAwaitAllInGroup(RoundelGroup *group);

/* The value's bytes: zeroed at first, aligned to 16, and at one address for its life. Write them
 * before resolving it. Null if they could not be allocated, in which case the value fails. */
void *mlirAsyncRuntimeGetValueStorage(RoundelValue *value);

/* Queues resume(handle). If the calling thread has just created one token, this is taken to be the
 * task that resolves it and the values created after it. */
void mlirAsyncRuntimeExecute(void *handle, RoundelResume resume);

/* Call resume(handle) once, on any thread, after the object resolves with an error or without. */
void mlirAsyncRuntimeAwaitTokenAndExecute(RoundelToken *token, void *handle, RoundelResume resume);
void mlirAsyncRuntimeAwaitValueAndExecute(RoundelValue *value, void *handle, RoundelResume resume);
void mlirAsyncRuntimeAwaitAllInGroupAndExecute(RoundelGroup *group, void *handle, RoundelResume resume);

/* The pool's size, at least 1. The name is spelt as LLVM spells it. */
int64_t mlirAsyncRuntimGetNumWorkerThreads(void);

/* Writes "Current thread id: " and a number to standard output. */
void mlirAsyncRuntimePrintCurrentThreadId(void);

#ifdef __cplusplus
}
#endif

#endif
