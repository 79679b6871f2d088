// A team of threads: OpenMP's, which are torch's own, or without OpenMP a pool of POSIX threads.

#include <sched.h>
#include <stdatomic.h>

typedef struct {
    _Alignas(64) atomic_int arrived;
    _Alignas(64) atomic_int round;
    _Alignas(64) atomic_long tickets;
} ThreadTeam;

typedef struct {
    ThreadTeam *team;
    int rank, size;
} Thread;

// One thread's part of a call. Its result must not depend on the size of the team, which may be less than was asked for.
typedef void Work(Thread me, const void *call);

#define FIRST_OF(me, total) ((total) * (me).rank / (me).size)
#define END_OF(me, total) ((total) * ((me).rank + 1) / (me).size)
#define FOR_OWN(index, me, total) for (int64_t index = FIRST_OF(me, total); index < END_OF(me, total); index++)

enum { SPINS_BEFORE_YIELDING = 20000 };

// OpenMP's own barrier may sleep, and a decode step has hundreds.
static void barrier(Thread me) {
    int round = me.team->round;
    if (++me.team->arrived == me.size) {
        me.team->arrived = 0;
        me.team->tickets = 0;
        me.team->round++;
    }
    for (int spins = 0; me.team->round == round; spins++)
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
}

typedef struct {
    int64_t first, end;
} Share;

// The next share of `total` items, or an empty one. Shares shrink to `least`, so that threads of unequal speed end together.
// Between two barriers, each job's `ticket` must be at least that of the job before, plus its items.
static Share take_share(Thread me, int64_t ticket, int64_t total, int64_t least) {
    long taken = me.team->tickets;
    for (;;) {
        int64_t first = MAX(taken - ticket, 0), rest = total - first;
        if (rest <= 0) return (Share){0, 0};
        int64_t count = me.size == 1 ? rest : MIN(MAX(rest * 3 / (4 * me.size), least), rest);
        if (atomic_compare_exchange_weak(&me.team->tickets, &taken, ticket + first + count)) return (Share){first, first + count};
    }
}

#ifdef _OPENMP
#include <omp.h>

static void run_team(int64_t threads, Work *work, const void *call) {
    ThreadTeam team = {0};
#pragma omp parallel num_threads(threads)
    work((Thread){&team, omp_get_thread_num(), omp_get_num_threads()}, call);
}

#else
#include <pthread.h>

// The kernels keep whole rows on the stack, and macOS gives a thread only 512 KiB.
enum { STACK_BYTES = 8 << 20, SPINS_BEFORE_SLEEPING = 200000 };

// The caller writes the fields after `is_busy` only while that is 0, and the worker reads them only while it is 1.
typedef struct Worker {
    pthread_mutex_t lock;
    pthread_cond_t woken;
    struct Worker *next;
    _Alignas(64) atomic_int is_busy;
    Thread me;
    Work *work;
    const void *call;
} Worker;

// Callers take turns. The workers last as long as the process.
static pthread_mutex_t pool_lock = PTHREAD_MUTEX_INITIALIZER;
static Worker *first_worker;

// A forked process has none of the workers, nor the thread that may have held the lock.
static void forget_pool(void) {
    first_worker = NULL;
    pthread_mutex_init(&pool_lock, NULL);
}

__attribute__((constructor)) static void forget_pool_in_forks(void) { pthread_atfork(NULL, NULL, forget_pool); }

static void *run_worker(void *given) {
    Worker *worker = given;
    for (;;) {
        // The next call often comes sooner than a sleeping thread would wake.
        for (int spins = 0; !worker->is_busy && spins < SPINS_BEFORE_SLEEPING; spins++) continue;
        if (!worker->is_busy) {
            pthread_mutex_lock(&worker->lock);
            while (!worker->is_busy) pthread_cond_wait(&worker->woken, &worker->lock);
            pthread_mutex_unlock(&worker->lock);
        }
        worker->work(worker->me, worker->call);
        worker->is_busy = 0;
    }
    return NULL;
}

// NULL if the system gives no more threads.
static Worker *start_worker(void) {
    Worker *worker = aligned_alloc(_Alignof(Worker), sizeof(Worker));
    if (!worker) return NULL;
    memset(worker, 0, sizeof(Worker));
    pthread_mutex_init(&worker->lock, NULL);
    pthread_cond_init(&worker->woken, NULL);
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int error = pthread_create(&thread, &attributes, run_worker, worker);
    pthread_attr_destroy(&attributes);
    if (!error) return worker;
    free(worker);
    return NULL;
}

static void run_team(int64_t threads, Work *work, const void *call) {
    ThreadTeam team = {0};
    pthread_mutex_lock(&pool_lock);
    int size = 1;
    for (Worker **slot = &first_worker; size < threads; slot = &(*slot)->next, size++) {
        if (!*slot) *slot = start_worker();
        if (!*slot) break;
    }
    Worker *worker = first_worker;
    for (int rank = 1; rank < size; rank++, worker = worker->next) {
        worker->me = (Thread){&team, rank, size};
        worker->work = work;
        worker->call = call;
        pthread_mutex_lock(&worker->lock);
        worker->is_busy = 1;
        pthread_cond_signal(&worker->woken);
        pthread_mutex_unlock(&worker->lock);
    }
    work((Thread){&team, 0, size}, call);
    worker = first_worker;
    for (int rank = 1; rank < size; rank++, worker = worker->next)
        for (int spins = 0; worker->is_busy; spins++)
            if (spins > SPINS_BEFORE_YIELDING) sched_yield();
    pthread_mutex_unlock(&pool_lock);
}
#endif
