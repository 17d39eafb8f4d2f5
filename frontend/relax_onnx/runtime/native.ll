; What threads.ll and memory.ll share. native.py fills in the names in capitals.
;
; A function named __tvm_ffi_* has TVM's calling convention, and Python or the VM calls it.

%Any = type { i32, i32, i64 }  ; TVMFFIAny: a type's index, padding, and the value

declare i32 @YIELD_CORE()

define internal i64 @integer(ptr %args, i32 %position) {
  %at = getelementptr %Any, ptr %args, i32 %position, i32 2
  %value = load i64, ptr %at
  ret i64 %value
}

define internal ptr @pointer(ptr %args, i32 %position) {
  %at = getelementptr %Any, ptr %args, i32 %position, i32 2
  %value = load ptr, ptr %at
  ret ptr %value
}

; One step of a busy wait.
define internal void @relax(i1 %gives_way) {
  br i1 %gives_way, label %yield, label %spin
yield:
  call i32 @YIELD_CORE()
  ret void
spin:
  SPIN_HINT
  ret void
}
