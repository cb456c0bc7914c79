! An enqueued dispatch from Fortran, on one rank. Device memory is a c_ptr.
program experts
  use, intrinsic :: iso_c_binding
  use mpi
  use rankweave
  implicit none
  real(c_float), target :: values(3) = [10, 20, 30]
  integer(c_int32_t), target :: chosen(3) = [1, -1, 0]
  integer(c_int64_t), target :: found(2)
  integer(c_int64_t), parameter :: one = 1, three = 3
  type(c_ptr) :: context, group, tokens, ids, rows, counts
  integer :: error

  call mpi_init(error)
  call check(rankweave_init(mpi_comm_world, context))
  call check(rankweave_alloc(context, c_sizeof(values), RANKWEAVE_DEVICE, tokens))
  call check(rankweave_alloc(context, c_sizeof(values), RANKWEAVE_DEVICE, rows))
  call check(rankweave_alloc(context, c_sizeof(chosen), RANKWEAVE_DEVICE, ids))
  call check(rankweave_alloc(context, c_sizeof(found), RANKWEAVE_DEVICE, counts))
  call check(rankweave_copy(context, tokens, c_loc(values), c_sizeof(values)))
  call check(rankweave_copy(context, ids, c_loc(chosen), c_sizeof(chosen)))
  call check(rankweave_group_create(context, group))
  call check(rankweave_group_dispatch(group, 2, 1, RANKWEAVE_F32, one, tokens, three, RANKWEAVE_I32, ids, rows, three, counts))
  call check(rankweave_group_prepare(group))
  call check(rankweave_group_enqueue(group, c_null_ptr))
  call check(rankweave_group_wait(group))
  call check(rankweave_copy(context, c_loc(values), rows, c_sizeof(values)))
  call check(rankweave_copy(context, c_loc(found), counts, c_sizeof(found)))
  if (.not. (all(abs(values - [30, 10, 0]) <= 0) .and. all(found == 1))) error stop "the rows are wrong"
  call check(rankweave_group_destroy(group))
  call check(rankweave_destroy(context))
  print "(a)", "passed"
  call mpi_finalize(error)

contains

  subroutine check(status)
    integer(c_int), intent(in) :: status
    if (status /= RANKWEAVE_OK) error stop rankweave_error_message()
  end subroutine
end program
