// A task has a child resolve its token, and the child then runs and awaits tasks of its own until the
// waiter sets a flag. None of those waits ever has to park.
// no reference counting
// expect: 50
func.func @keep_busy(%ready: !async.token, %flag: memref<i64>) {
  async.runtime.set_available %ready : !async.token
  scf.while : () -> () {
    %zero = arith.constant 0 : i64
    %seen = memref.atomic_rmw addi %zero, %flag[] : (i64, memref<i64>) -> i64
    %clear = arith.cmpi eq, %seen, %zero : i64
    scf.condition(%clear)
  } do {
    %step = async.execute { async.yield }
    async.await %step : !async.token
    scf.yield
  }
  return
}

func.func @run_child(%ready: !async.token, %flag: memref<i64>) {
  %child = async.execute {
    func.call @keep_busy(%ready, %flag) : (!async.token, memref<i64>) -> ()
    async.yield
  }
  async.await %child : !async.token
  return
}

func.func @launch(%ready: !async.token, %flag: memref<i64>, %done: !async.token)
    attributes {passthrough = ["presplitcoroutine"]} {
  %id = async.coro.id
  %handle = async.coro.begin %id
  %state = async.coro.save %handle
  async.runtime.resume %handle
  async.coro.suspend %state, ^return, ^task, ^free
^task:
  call @run_child(%ready, %flag) : (!async.token, memref<i64>) -> ()
  async.runtime.set_available %done : !async.token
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
  %done = async.runtime.create : !async.token
  // After this wait, the next object is the only one that the next task could be for.
  %other = async.execute { async.yield }
  async.await %other : !async.token
  %ready = async.runtime.create : !async.token
  call @launch(%ready, %flag, %done) : (!async.token, memref<i64>, !async.token) -> ()
  async.runtime.await %ready : !async.token
  %old = memref.atomic_rmw addi %one, %flag[] : (i64, memref<i64>) -> i64
  async.runtime.await %done : !async.token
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
