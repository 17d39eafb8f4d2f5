; The thread pool behind parallel loops. See threads.py.
;
; A loop is a job of tasks, in one share for each thread. Its caller offers the job to idle workers,
; takes tasks itself until none is left, and withdraws the offers that nobody took up. So it never
; waits for a worker that has no core, and callers share the workers without queueing. A thread
; starts on its own share, which it may still have in its cache, and then helps the slower ones.

; The loop's body, its captured values, the threads that have come, an error, a TVMParallelGroupEnv,
; and the shares.
%Job = type { ptr, ptr, i32, ptr, { ptr, i32 }, ptr }

; How many of its TASKS_IN_SHARE tasks are taken, alone in a cache line.
%Share = type { i32, [60 x i8] }

; A mailbox and the lock that the worker sleeps on, alone in their cache lines. A mailbox holds
; 0 (idle), 2 (asleep), a job's address (offered), or that address plus 1 (at work).
%Worker = type { i64, ptr, [112 x i8] }

@workers = internal global [MAX_WORKERS x %Worker] zeroinitializer, align 128
@worker_count = internal global i32 0
@spin_rounds = internal global i32 0
@thread_count = internal global ptr null  ; the key of a thread-local; null in TVM's other callers

declare void @llvm.memset.p0.i32(ptr, i8, i32, i1)
declare i32 @TVMBackendParallelLaunch(ptr, ptr, i32)
declare i32 @TVMFFIEnvModRegisterContextSymbol(ptr, ptr)
declare void @TVMFFIErrorMoveFromRaised(ptr)
declare void @TVMFFIErrorSetRaised(ptr)
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)
declare i32 @TVMFFIObjectDecRef(ptr)

; Python's portable threads, none of which needs the interpreter's lock.
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare ptr @PyThread_tss_alloc()
declare i32 @PyThread_tss_create(ptr)
declare ptr @PyThread_tss_get(ptr)
declare i32 @PyThread_tss_set(ptr, ptr)

; Runs tasks until none is left. Keeps the first error.
define internal void @work(ptr %job, i32 %own) {
entry:
  %raised = alloca ptr
  %body = load ptr, ptr %job
  %captures.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %captures = load ptr, ptr %captures.at
  %error.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %env = getelementptr %Job, ptr %job, i32 0, i32 4
  %tasks.at = getelementptr %Job, ptr %job, i32 0, i32 4, i32 1
  %tasks = load i32, ptr %tasks.at
  %count = udiv i32 %tasks, TASKS_IN_SHARE
  %shares.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %shares = load ptr, ptr %shares.at
  br label %visit
visit:
  %visited = phi i32 [ 0, %entry ], [ %more, %leave ]
  %unwrapped = add i32 %own, %visited
  %number = urem i32 %unwrapped, %count
  %share = getelementptr %Share, ptr %shares, i32 %number
  %first = mul i32 %number, TASKS_IN_SHARE
  br label %claim
claim:
  %seen = load atomic i32, ptr %share monotonic, align 4
  %seems_left = icmp slt i32 %seen, TASKS_IN_SHARE
  br i1 %seems_left, label %take, label %leave
take:
  %taken = atomicrmw add ptr %share, i32 1 monotonic
  %is_left = icmp slt i32 %taken, TASKS_IN_SHARE
  br i1 %is_left, label %run, label %leave
leave:
  %more = add i32 %visited, 1
  %goes_on = icmp slt i32 %more, %count
  br i1 %goes_on, label %visit, label %done
run:
  %task = add i32 %first, %taken
  %status = call i32 %body(i32 %task, ptr %env, ptr %captures)
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %claim, label %failed
failed:
  call void @TVMFFIErrorMoveFromRaised(ptr %raised)
  %error = load ptr, ptr %raised
  %swap = cmpxchg ptr %error.at, ptr null, ptr %error acq_rel monotonic
  %is_first = extractvalue { ptr, i1 } %swap, 1
  br i1 %is_first, label %claim, label %drop
drop:
  call i32 @TVMFFIObjectDecRef(ptr %error)
  br label %claim
done:
  ret void
}

; A worker's life. It spins for a while after each job, since the next usually follows at once.
define internal void @serve(ptr %mailbox) {
entry:
  %key = load ptr, ptr @thread_count
  call i32 @PyThread_tss_set(ptr %key, ptr inttoptr (i64 1 to ptr))
  %lock.at = getelementptr %Worker, ptr %mailbox, i32 0, i32 1
  %lock = load ptr, ptr %lock.at
  %rounds = load i32, ptr @spin_rounds
  br label %idle
idle:
  br label %poll
poll:
  %polls = phi i32 [ 0, %idle ], [ %more, %wait ]
  %mail = load atomic i64, ptr %mailbox monotonic, align 8
  %is_offered = icmp ne i64 %mail, 0
  br i1 %is_offered, label %accept, label %empty
empty:
  %round = lshr i32 %polls, 6
  %is_bored = icmp uge i32 %round, %rounds
  br i1 %is_bored, label %doze, label %wait
wait:
  %more = add i32 %polls, 1
  %step = and i32 %more, 63
  %ends_round = icmp eq i32 %step, 0
  call void @relax(i1 %ends_round)
  br label %poll
doze:
  %dozed = cmpxchg ptr %mailbox, i64 0, i64 2 acq_rel monotonic
  %is_asleep = extractvalue { i64, i1 } %dozed, 1
  br i1 %is_asleep, label %sleep, label %idle
sleep:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %idle
accept:
  %busy = or i64 %mail, 1
  %accepted = cmpxchg ptr %mailbox, i64 %mail, i64 %busy acquire monotonic
  %is_ours = extractvalue { i64, i1 } %accepted, 1
  br i1 %is_ours, label %help, label %idle
help:
  %job = inttoptr i64 %mail to ptr
  %come.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %earlier = atomicrmw add ptr %come.at, i32 1 monotonic
  %own = add i32 %earlier, 1
  call void @work(ptr %job, i32 %own)
  store atomic i64 0, ptr %mailbox release, align 8
  br label %idle
}

; Offers a job to the first `wanted` free workers. Returns how many mailboxes it went through.
define internal i32 @offer(i64 %job, i32 %wanted) {
entry:
  %count = load atomic i32, ptr @worker_count acquire, align 4
  br label %next
next:
  %i = phi i32 [ 0, %entry ], [ %after, %look ], [ %after, %post ], [ %after, %posted ], [ %after, %wake ]
  %left = phi i32 [ %wanted, %entry ], [ %left, %look ], [ %left, %post ], [ %fewer, %posted ], [ %fewer, %wake ]
  %after = add i32 %i, 1
  %fewer = sub i32 %left, 1
  %has_workers = icmp slt i32 %i, %count
  %wants_more = icmp sgt i32 %left, 0
  %goes_on = and i1 %has_workers, %wants_more
  br i1 %goes_on, label %look, label %done
look:
  %mailbox = getelementptr %Worker, ptr @workers, i32 %i
  %state = load atomic i64, ptr %mailbox monotonic, align 8
  %is_free = icmp ule i64 %state, 2
  br i1 %is_free, label %post, label %next
post:
  %swap = cmpxchg ptr %mailbox, i64 %state, i64 %job acq_rel monotonic
  %is_posted = extractvalue { i64, i1 } %swap, 1
  br i1 %is_posted, label %posted, label %next
posted:
  %was_asleep = icmp eq i64 %state, 2
  br i1 %was_asleep, label %wake, label %next
wake:
  %lock.at = getelementptr %Worker, ptr %mailbox, i32 0, i32 1
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %next
done:
  ret i32 %i
}

; Returns when none of the first `count` workers is at the job, or can still take it up.
define internal void @withdraw(i64 %job, i32 %count) {
entry:
  %busy = or i64 %job, 1
  br label %next
next:
  %i = phi i32 [ 0, %entry ], [ %after, %poll ]
  %after = add i32 %i, 1
  %mailbox = getelementptr %Worker, ptr @workers, i32 %i
  %goes_on = icmp slt i32 %i, %count
  br i1 %goes_on, label %revoke, label %done
revoke:
  %ignored = cmpxchg ptr %mailbox, i64 %job, i64 0 acq_rel monotonic
  br label %poll
poll:
  %polls = phi i64 [ 0, %revoke ], [ %more, %wait ]
  %state = load atomic i64, ptr %mailbox acquire, align 8
  %is_busy = icmp eq i64 %state, %busy
  br i1 %is_busy, label %wait, label %next
wait:
  %more = add i64 %polls, 1
  %is_overdue = icmp ugt i64 %polls, 4096  ; the worker may be waiting for this very core
  call void @relax(i1 %is_overdue)
  br label %poll
done:
  ret void
}

; Stands in for TVMBackendParallelLaunch.
define internal i32 @launch(ptr %body, ptr %captures, i32 %tasks) {
entry:
  %job = alloca %Job, align 64
  %key = load ptr, ptr @thread_count
  %setting = call ptr @PyThread_tss_get(ptr %key)
  %count = ptrtoint ptr %setting to i32
  %is_foreign = icmp eq i32 %count, 0
  br i1 %is_foreign, label %foreign, label %ours
ours:
  %is_alone = icmp eq i32 %count, 1
  br i1 %is_alone, label %alone, label %own
alone:
  %env = getelementptr %Job, ptr %job, i32 0, i32 4
  store { ptr, i32 } { ptr null, i32 1 }, ptr %env
  %outcome = call i32 %body(i32 0, ptr %env, ptr %captures)
  ret i32 %outcome
foreign:
  %status = call i32 @TVMBackendParallelLaunch(ptr %body, ptr %captures, i32 %tasks)
  ret i32 %status
own:
  %with_body = insertvalue %Job zeroinitializer, ptr %body, 0
  %with_captures = insertvalue %Job %with_body, ptr %captures, 1
  %shares = alloca %Share, i32 %count, align 64
  %bytes = mul i32 %count, 64
  call void @llvm.memset.p0.i32(ptr %shares, i8 0, i32 %bytes, i1 false)
  %with_shares = insertvalue %Job %with_captures, ptr %shares, 5
  %all = mul i32 %count, TASKS_IN_SHARE
  %whole = insertvalue %Job %with_shares, i32 %all, 4, 1
  store %Job %whole, ptr %job
  %address = ptrtoint ptr %job to i64
  %helpers = sub i32 %count, 1
  %asked = call i32 @offer(i64 %address, i32 %helpers)
  call void @work(ptr %job, i32 0)
  call void @withdraw(i64 %address, i32 %asked)
  %error.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %error = load ptr, ptr %error.at
  %is_fine = icmp eq ptr %error, null
  br i1 %is_fine, label %fine, label %failed
fine:
  ret i32 0
failed:
  call void @TVMFFIErrorSetRaised(ptr %error)
  call i32 @TVMFFIObjectDecRef(ptr %error)
  ret i32 -1
}

@launch_symbol = private constant [27 x i8] c"__TVMBackendParallelLaunch\00"

; install_pool(spin_rounds): code that is loaded from now on calls @launch.
define i32 @__tvm_ffi_install_pool(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %rounds = call i64 @integer(ptr %args, i32 0)
  %narrow = trunc i64 %rounds to i32
  store i32 %narrow, ptr @spin_rounds
  %key = call ptr @PyThread_tss_alloc()
  call i32 @PyThread_tss_create(ptr %key)
  store ptr %key, ptr @thread_count
  %status = call i32 @TVMFFIEnvModRegisterContextSymbol(ptr @launch_symbol, ptr @launch)
  ret i32 %status
}

; start_worker(index). If the system has no thread to give, callers withdraw their offers as usual.
define i32 @__tvm_ffi_start_worker(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %index = call i64 @integer(ptr %args, i32 0)
  %mailbox = getelementptr %Worker, ptr @workers, i64 %index
  %lock.at = getelementptr %Worker, ptr %mailbox, i32 0, i32 1
  %lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr %lock.at
  store i64 0, ptr %mailbox
  call i64 @PyThread_start_new_thread(ptr @serve, ptr %mailbox)
  %narrow = trunc i64 %index to i32
  %count = add i32 %narrow, 1
  store atomic i32 %count, ptr @worker_count release, align 4
  ret i32 0
}

; forget_workers(), in a forked child.
define i32 @__tvm_ffi_forget_workers(ptr %self, ptr %args, i32 %arity, ptr %result) {
  store i32 0, ptr @worker_count
  ret i32 0
}

; call_on_threads(count, function, arguments...)
define i32 @__tvm_ffi_call_on_threads(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %count = call ptr @pointer(ptr %args, i32 0)
  %function = call ptr @pointer(ptr %args, i32 1)
  %rest = getelementptr %Any, ptr %args, i32 2
  %rest_count = sub i32 %arity, 2
  %key = load ptr, ptr @thread_count
  %outer = call ptr @PyThread_tss_get(ptr %key)
  call i32 @PyThread_tss_set(ptr %key, ptr %count)
  %status = call i32 @TVMFFIFunctionCall(ptr %function, ptr %rest, i32 %rest_count, ptr %result)
  call i32 @PyThread_tss_set(ptr %key, ptr %outer)
  ret i32 %status
}
