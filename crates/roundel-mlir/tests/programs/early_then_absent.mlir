// A task resolves its token and blocks on a gate. The waiter opens it, and then watches a flag without
// calling the runtime, so another thread has to finish the task.
// no reference counting
// expect: 50
func.func private @usleep(i32) -> i32

func.func @launch(%ready: !async.token, %gate: !async.token, %flag: memref<i64>)
    attributes {passthrough = ["presplitcoroutine"]} {
  %id = async.coro.id
  %handle = async.coro.begin %id
  %state = async.coro.save %handle
  async.runtime.resume %handle
  async.coro.suspend %state, ^return, ^task, ^free
^task:
  async.runtime.set_available %ready : !async.token
  async.runtime.await %gate : !async.token
  %one = arith.constant 1 : i64
  %old = memref.atomic_rmw addi %one, %flag[] : (i64, memref<i64>) -> i64
  cf.br ^free
^free:
  async.coro.free %id, %handle
  cf.br ^return
^return:
  async.coro.end %handle
  return
}

func.func @attempt() -> i64 {
  %zero = arith.constant 0 : i64
  %flag = memref.alloc() : memref<i64>
  memref.store %zero, %flag[] : memref<i64>
  %one = arith.constant 1 : i64
  %gate = async.runtime.create : !async.token
  // After this wait, the next object is the only one that the next task could be for.
  %other = async.execute { async.yield }
  async.await %other : !async.token
  %ready = async.runtime.create : !async.token
  call @launch(%ready, %gate, %flag) : (!async.token, !async.token, memref<i64>) -> ()
  async.runtime.await %ready : !async.token
  async.runtime.set_available %gate : !async.token
  scf.while : () -> () {
    %seen = memref.atomic_rmw addi %zero, %flag[] : (i64, memref<i64>) -> i64
    %clear = arith.cmpi eq, %seen, %zero : i64
    scf.condition(%clear)
  } do {
    %pause = arith.constant 100 : i32
    %ignored = func.call @usleep(%pause) : (i32) -> i32
    scf.yield
  }
  memref.dealloc %flag : memref<i64>
  return %one : i64
}

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rounds = arith.constant 50 : index
  %zero = arith.constant 0 : i64
  %total = scf.for %i = %c0 to %rounds step %c1 iter_args(%sum = %zero) -> i64 {
    %result = func.call @attempt() : () -> i64
    %next = arith.addi %sum, %result : i64
    scf.yield %next : i64
  }
  vector.print %total : i64
  return
}
