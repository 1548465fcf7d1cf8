// The token created just before a launch is not that task's. Another task resolves it, while the first
// is blocked on a gate that the token's waiter opens next.
// no reference counting
// expect: 50
func.func private @usleep(i32) -> i32

func.func @launch(%gate: !async.token, %done: !async.token)
    attributes {passthrough = ["presplitcoroutine"]} {
  %id = async.coro.id
  %handle = async.coro.begin %id
  %state = async.coro.save %handle
  async.runtime.resume %handle
  async.coro.suspend %state, ^return, ^task, ^free
^task:
  async.runtime.await %gate : !async.token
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
  call @launch(%gate, %done) : (!async.token, !async.token) -> ()
  %resolver = async.execute {
    %pause = arith.constant 2000 : i32
    %ignored = func.call @usleep(%pause) : (i32) -> i32
    async.runtime.set_available %ready : !async.token
    async.yield
  }
  async.runtime.await %ready : !async.token
  async.runtime.set_available %gate : !async.token
  async.runtime.await %done : !async.token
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
