// The token that the outermost waiter needs is resolved 1,000 blocking levels down, by a task that
// then blocks on a gate which that waiter opens next.
// no reference counting
// expect: 5
func.func @descend(%depth: i64, %ready: !async.token, %gate: !async.token) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %bottom = arith.cmpi eq, %depth, %zero : i64
  cf.cond_br %bottom, ^stop, ^deeper
^stop:
  async.runtime.set_available %ready : !async.token
  async.runtime.await %gate : !async.token
  return
^deeper:
  %less = arith.subi %depth, %one : i64
  %task = async.execute {
    func.call @descend(%less, %ready, %gate) : (i64, !async.token, !async.token) -> ()
    async.yield
  }
  async.await %task : !async.token
  return
}

func.func @launch(%ready: !async.token, %gate: !async.token, %done: !async.token)
    attributes {passthrough = ["presplitcoroutine"]} {
  %id = async.coro.id
  %handle = async.coro.begin %id
  %state = async.coro.save %handle
  async.runtime.resume %handle
  async.coro.suspend %state, ^return, ^task, ^free
^task:
  %depth = arith.constant 1000 : i64
  call @descend(%depth, %ready, %gate) : (i64, !async.token, !async.token) -> ()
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
  %one = arith.constant 1 : i64
  %gate = async.runtime.create : !async.token
  %done = async.runtime.create : !async.token
  // After this wait, the next object is the only one that the next task could be for.
  %other = async.execute { async.yield }
  async.await %other : !async.token
  %ready = async.runtime.create : !async.token
  call @launch(%ready, %gate, %done) : (!async.token, !async.token, !async.token) -> ()
  async.runtime.await %ready : !async.token
  async.runtime.set_available %gate : !async.token
  async.runtime.await %done : !async.token
  return %one : i64
}

func.func @main() {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %rounds = arith.constant 5 : index
  %zero = arith.constant 0 : i64
  %total = scf.for %i = %c0 to %rounds step %c1 iter_args(%sum = %zero) -> i64 {
    %result = func.call @attempt() : () -> i64
    %next = arith.addi %sum, %result : i64
    scf.yield %next : i64
  }
  vector.print %total : i64
  return
}
