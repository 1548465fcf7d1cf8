// Each member of a group resolves its token, and then blocks on a gate that opens after the group.
// no reference counting
// expect: 50
func.func @launch(%ready: !async.token, %gate: !async.token, %done: !async.token)
    attributes {passthrough = ["presplitcoroutine"]} {
  %id = async.coro.id
  %handle = async.coro.begin %id
  %state = async.coro.save %handle
  async.runtime.resume %handle
  async.coro.suspend %state, ^return, ^task, ^free
^task:
  async.runtime.set_available %ready : !async.token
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
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %width = arith.constant 8 : index
  %one = arith.constant 1 : i64
  %gate = async.runtime.create : !async.token
  %started = async.create_group %width : !async.group
  %finished = async.create_group %width : !async.group
  scf.for %i = %c0 to %width step %c1 {
    %done = async.runtime.create : !async.token
    // After this wait, the next object is the only one that the next task could be for.
    %other = async.execute { async.yield }
    async.await %other : !async.token
    %ready = async.runtime.create : !async.token
    func.call @launch(%ready, %gate, %done) : (!async.token, !async.token, !async.token) -> ()
    %place = async.add_to_group %ready, %started : !async.token
    %same = async.add_to_group %done, %finished : !async.token
  }
  async.await_all %started
  async.runtime.set_available %gate : !async.token
  async.await_all %finished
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
