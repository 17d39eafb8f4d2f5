; The allocator behind the VM's tensors. See memory.py.
;
; Large blocks come from a first-fit list of free spans, in address order, where neighbours merge.
; Freeing takes no lock: the block goes on a stack that the next allocation sorts into the list.

%Span = type { ptr, i64 }  ; at the start of free memory: the next span, and this one's bytes

; The first 128 bytes of a block, which make it one of TVM's tensors of bytes.
%Block = type {
  i64, i32, i32, ptr,                     ; TVMFFIObject: reference counts, type, padding, deleter
  ptr, i32, i32, i32, i32, ptr, ptr, i64, ; DLTensor: data, device, rank, dtype, shape, strides, offset
  i64, i64,                               ; the shape and the strides
  ptr, i64                                ; what to free: malloc's pointer, or else the span's bytes
}

@free_spans = internal global ptr null
@returned = internal global ptr null
@is_locked = internal global i32 0
@grow = internal global ptr null         ; Python's function that adds memory
@create_view = internal global ptr null  ; runtime.TVMTensorCreateView

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @TVMFFIObjectIncRef(ptr)

define internal ptr @size_field(ptr %span) {
  %at = getelementptr %Span, ptr %span, i32 0, i32 1
  ret ptr %at
}

define internal void @give_back(ptr %span, i64 %size) {
entry:
  %size.at = call ptr @size_field(ptr %span)
  store i64 %size, ptr %size.at
  br label %push
push:
  %top = load atomic ptr, ptr @returned monotonic, align 8
  store ptr %top, ptr %span
  %swap = cmpxchg ptr @returned, ptr %top, ptr %span release monotonic
  %is_pushed = extractvalue { ptr, i1 } %swap, 1
  br i1 %is_pushed, label %done, label %push
done:
  ret void
}

; Joins a span of the list with the next one, if they touch.
define internal void @merge(ptr %span) {
  %next = load ptr, ptr %span
  %size.at = call ptr @size_field(ptr %span)
  %size = load i64, ptr %size.at
  %end = getelementptr i8, ptr %span, i64 %size
  %touches = icmp eq ptr %end, %next
  br i1 %touches, label %join, label %done
join:
  %other = load %Span, ptr %next
  %other_size = extractvalue %Span %other, 1
  %total = add i64 %size, %other_size
  %joined = insertvalue %Span %other, i64 %total, 1
  store %Span %joined, ptr %span
  br label %done
done:
  ret void
}

define internal void @insert(ptr %span) {
entry:
  br label %walk
walk:
  %link = phi ptr [ @free_spans, %entry ], [ %next, %walk ]
  %next = load ptr, ptr %link
  %exists = icmp ne ptr %next, null
  %is_lower = icmp ult ptr %next, %span
  %goes_on = and i1 %exists, %is_lower
  br i1 %goes_on, label %walk, label %found
found:
  store ptr %next, ptr %span
  store ptr %span, ptr %link
  call void @merge(ptr %span)
  %is_first = icmp eq ptr %link, @free_spans
  br i1 %is_first, label %done, label %merge_lower
merge_lower:
  call void @merge(ptr %link)
  br label %done
done:
  ret void
}

; Locks the list, and sorts the returned blocks into it.
define internal void @open_list() {
entry:
  br label %lock
lock:
  %tries = phi i64 [ 0, %entry ], [ %more, %wait ]
  %was_locked = atomicrmw xchg ptr @is_locked, i32 1 acquire
  %is_ours = icmp eq i32 %was_locked, 0
  br i1 %is_ours, label %locked, label %wait
wait:
  %more = add i64 %tries, 1
  %is_overdue = icmp ugt i64 %tries, 64
  call void @relax(i1 %is_overdue)
  br label %lock
locked:
  %top = atomicrmw xchg ptr @returned, ptr null acquire
  br label %next
next:
  %span = phi ptr [ %top, %locked ], [ %below, %sort ]
  %exists = icmp ne ptr %span, null
  br i1 %exists, label %sort, label %done
sort:
  %below = load ptr, ptr %span
  call void @insert(ptr %span)
  br label %next
done:
  ret void
}

define internal void @close_list() {
  store atomic i32 0, ptr @is_locked release, align 4
  ret void
}

; The start of the first span with `size` bytes, or null.
define internal ptr @take(i64 %size) {
entry:
  call void @open_list()
  br label %walk
walk:
  %link = phi ptr [ @free_spans, %entry ], [ %span, %measure ]
  %span = load ptr, ptr %link
  %exists = icmp ne ptr %span, null
  br i1 %exists, label %measure, label %done
measure:
  %fields = load %Span, ptr %span
  %available = extractvalue %Span %fields, 1
  %fits = icmp uge i64 %available, %size
  br i1 %fits, label %unlink, label %walk
unlink:
  %next = extractvalue %Span %fields, 0
  store ptr %next, ptr %link
  %spare = sub i64 %available, %size
  %has_spare = icmp ne i64 %spare, 0
  br i1 %has_spare, label %split, label %done
split:
  %rest = getelementptr i8, ptr %span, i64 %size
  %rest_fields = insertvalue %Span %fields, i64 %spare, 1
  store %Span %rest_fields, ptr %rest
  store ptr %rest, ptr %link
  br label %done
done:
  call void @close_list()
  ret ptr %span
}

; A block's deleter. Bit 1 of `flags` says that no weak reference is left either.
define internal void @delete(ptr %block, i32 %flags) {
  %weak = and i32 %flags, 2
  %is_unreferenced = icmp ne i32 %weak, 0
  br i1 %is_unreferenced, label %release, label %done
release:
  %fields = load %Block, ptr %block
  %base = extractvalue %Block %fields, 14
  %is_small = icmp ne ptr %base, null
  br i1 %is_small, label %small, label %large
small:
  call void @free(ptr %base)
  br label %done
large:
  %size = extractvalue %Block %fields, 15
  call void @give_back(ptr %block, i64 %size)
  br label %done
done:
  ret void
}

; One strong and one weak reference, the type ffi.Tensor, CPU 0, rank 1, uint8 and stride 1.
@blank_block = private constant %Block {
  i64 u0x100000001, i32 70, i32 0, ptr @delete,
  ptr null, i32 1, i32 0, i32 1, i32 u0x10801, ptr null, ptr null, i64 0,
  i64 0, i64 1,
  ptr null, i64 0
}

define internal void @return_block(ptr %block, i64 %bytes, ptr %base, i64 %size, ptr %result) {
  %data = getelementptr i8, ptr %block, i64 128
  %shape = getelementptr %Block, ptr %block, i32 0, i32 12
  %strides = getelementptr %Block, ptr %block, i32 0, i32 13
  %blank = load %Block, ptr @blank_block
  %with_data = insertvalue %Block %blank, ptr %data, 4
  %with_shape = insertvalue %Block %with_data, ptr %shape, 9
  %with_strides = insertvalue %Block %with_shape, ptr %strides, 10
  %with_bytes = insertvalue %Block %with_strides, i64 %bytes, 12
  %with_base = insertvalue %Block %with_bytes, ptr %base, 14
  %whole = insertvalue %Block %with_base, i64 %size, 15
  store %Block %whole, ptr %block
  %address = ptrtoint ptr %block to i64
  %value = insertvalue %Any { i32 70, i32 0, i64 0 }, i64 %address, 2
  store %Any %value, ptr %result
  ret void
}

; The bytes of a tensor, from its ffi.Shape and its DLDataType.
define internal i64 @byte_count(ptr %shape, i64 %dtype) {
entry:
  %cell.at = getelementptr i8, ptr %shape, i64 24
  %cell = load { ptr, i64 }, ptr %cell.at
  %dims = extractvalue { ptr, i64 } %cell, 0
  %rank = extractvalue { ptr, i64 } %cell, 1
  %shifted = lshr i64 %dtype, 8
  %bits = and i64 %shifted, 255
  %padded = add i64 %bits, 7
  %width = lshr i64 %padded, 3
  br label %next
next:
  %axis = phi i64 [ 0, %entry ], [ %after, %multiply ]
  %bytes = phi i64 [ %width, %entry ], [ %product, %multiply ]
  %goes_on = icmp ult i64 %axis, %rank
  br i1 %goes_on, label %multiply, label %done
multiply:
  %dim.at = getelementptr i64, ptr %dims, i64 %axis
  %dim = load i64, ptr %dim.at
  %product = mul i64 %bytes, %dim
  %after = add i64 %axis, 1
  br label %next
done:
  ret i64 %bytes
}

; Makes `result` a tensor of bytes.
define internal i32 @allocate(i64 %bytes, ptr %result) {
entry:
  %request = alloca %Any
  %nothing = alloca %Any
  %padded = call i64 @llvm.uadd.sat.i64(i64 %bytes, i64 191)
  %size = and i64 %padded, -64
  %is_small = icmp ult i64 %size, SMALL_BYTES
  br i1 %is_small, label %small, label %large
small:
  %loose = add i64 %size, 64
  %base = call ptr @malloc(i64 %loose)
  %has_base = icmp ne ptr %base, null
  br i1 %has_base, label %align, label %large
align:
  %beyond = getelementptr i8, ptr %base, i64 63
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %beyond, i64 -64)
  call void @return_block(ptr %aligned, i64 %bytes, ptr %base, i64 0, ptr %result)
  ret i32 0
large:
  %block = call ptr @take(i64 %size)
  %has_block = icmp ne ptr %block, null
  br i1 %has_block, label %taken, label %ask
taken:
  call void @return_block(ptr %block, i64 %bytes, ptr null, i64 %size, ptr %result)
  ret i32 0
ask:
  %wanted = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %size, 2
  store %Any %wanted, ptr %request
  store %Any zeroinitializer, ptr %nothing
  %grow = load ptr, ptr @grow
  %status = call i32 @TVMFFIFunctionCall(ptr %grow, ptr %request, i32 1, ptr %nothing)
  %has_grown = icmp eq i32 %status, 0
  br i1 %has_grown, label %large, label %failed
failed:
  ret i32 %status
}

; Stands in for the VM's alloc_storage(vm, shape, device, dtype, scope).
define i32 @__tvm_ffi_vm.builtin.alloc_storage(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %shape = call ptr @pointer(ptr %args, i32 1)
  %dtype = call i64 @integer(ptr %args, i32 3)
  %bytes = call i64 @byte_count(ptr %shape, i64 %dtype)
  %status = call i32 @allocate(i64 %bytes, ptr %result)
  ret i32 %status
}

; Stands in for the VM's alloc_shape_heap(vm, count), which takes a lock that a fork may strand.
define i32 @__tvm_ffi_vm.builtin.alloc_shape_heap(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %count = call i64 @integer(ptr %args, i32 1)
  %bytes = mul i64 %count, 8
  %status = call i32 @allocate(i64 %bytes, ptr %result)
  %is_fine = icmp eq i32 %status, 0
  br i1 %is_fine, label %retype, label %done
retype:
  %block = call ptr @pointer(ptr %result, i32 0)
  %dtype.at = getelementptr %Block, ptr %block, i32 0, i32 8
  store i32 u0x14000, ptr %dtype.at  ; int64
  %shape.at = getelementptr %Block, ptr %block, i32 0, i32 12
  store i64 %count, ptr %shape.at
  br label %done
done:
  ret i32 %status
}

; Stands in for the VM's alloc_tensor(storage, offset, shape, dtype).
define i32 @__tvm_ffi_vm.builtin.alloc_tensor(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %reordered = alloca [4 x %Any]
  %given = load [4 x %Any], ptr %args
  %offset = extractvalue [4 x %Any] %given, 1
  %shape = extractvalue [4 x %Any] %given, 2
  %dtype = extractvalue [4 x %Any] %given, 3
  %with_shape = insertvalue [4 x %Any] %given, %Any %shape, 1
  %with_dtype = insertvalue [4 x %Any] %with_shape, %Any %dtype, 2
  %whole = insertvalue [4 x %Any] %with_dtype, %Any %offset, 3
  store [4 x %Any] %whole, ptr %reordered
  %create_view = load ptr, ptr @create_view
  %status = call i32 @TVMFFIFunctionCall(ptr %create_view, ptr %reordered, i32 4, ptr %result)
  ret i32 %status
}

; install_allocator(grow, create_view)
define i32 @__tvm_ffi_install_allocator(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %grow = call ptr @pointer(ptr %args, i32 0)
  call i32 @TVMFFIObjectIncRef(ptr %grow)
  store ptr %grow, ptr @grow
  %create_view = call ptr @pointer(ptr %args, i32 1)
  call i32 @TVMFFIObjectIncRef(ptr %create_view)
  store ptr %create_view, ptr @create_view
  ret i32 0
}

; add_span(address, bytes)
define i32 @__tvm_ffi_add_span(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %span = call ptr @pointer(ptr %args, i32 0)
  %size = call i64 @integer(ptr %args, i32 1)
  call void @give_back(ptr %span, i64 %size)
  ret i32 0
}

; take_spans(): the address of the list, which is the caller's from now on.
define i32 @__tvm_ffi_take_spans(ptr %self, ptr %args, i32 %arity, ptr %result) {
  call void @open_list()
  %first = load i64, ptr @free_spans
  store ptr null, ptr @free_spans
  call void @close_list()
  %value = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %first, 2
  store %Any %value, ptr %result
  ret i32 0
}

; mend_list(), in a forked child. A list that another thread had open may be half changed.
define i32 @__tvm_ffi_mend_list(ptr %self, ptr %args, i32 %arity, ptr %result) {
  %state = load i32, ptr @is_locked
  %was_open = icmp ne i32 %state, 0
  %first = load ptr, ptr @free_spans
  %kept = select i1 %was_open, ptr null, ptr %first
  store ptr %kept, ptr @free_spans
  call void @close_list()
  ret i32 0
}
