! Rankweave for Fortran: the functions of rankweave.h, which describes them. Compile it with your program.
!
! Strings are Fortran's own, a communicator is its integer handle (comm%mpi_val with mpi_f08), and strings and
! offsets that C takes as null are optional. Handles are c_ptr. Data is passed as c_loc(array), or as what rankweave_alloc
! gave. Ranks and offsets count from 0.
module rankweave
  use, intrinsic :: iso_c_binding
  implicit none
  private

  integer(c_int), parameter, public :: RANKWEAVE_OK = 0, RANKWEAVE_INVALID = 1, RANKWEAVE_UNAVAILABLE = 2, &
    RANKWEAVE_OUT_OF_MEMORY = 3, RANKWEAVE_TIMEOUT = 4, RANKWEAVE_CANCELLED = 5, RANKWEAVE_POISONED = 6, &
    RANKWEAVE_IO = 7, RANKWEAVE_VERIFICATION = 8, RANKWEAVE_INTERNAL = 9
  integer(c_int), parameter, public :: RANKWEAVE_F32 = 1, RANKWEAVE_F64 = 2, RANKWEAVE_C64 = 3, RANKWEAVE_C128 = 4, &
    RANKWEAVE_I32 = 5, RANKWEAVE_I64 = 6, RANKWEAVE_BYTE = 7
  integer(c_int), parameter, public :: RANKWEAVE_HOST = 1, RANKWEAVE_DEVICE = 2
  integer(c_int), parameter, public :: RANKWEAVE_SUM = 1, RANKWEAVE_PRODUCT = 2, RANKWEAVE_MIN = 3, RANKWEAVE_MAX = 4
  integer(c_int), parameter, public :: RANKWEAVE_ROW_MAJOR = 0, RANKWEAVE_COLUMN_MAJOR = 1

  ! Unlike in C, it is column-major unless you say otherwise.
  type, bind(c), public :: rankweave_matrix
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: rows = 0, cols = 0, block_rows = 0, block_cols = 0, row_offset = 0, col_offset = 0, ld = 0
    integer(c_int) :: type = 0, storage = RANKWEAVE_COLUMN_MAJOR, grid_rows = 0, grid_cols = 0
    integer(c_int) :: grid_order = RANKWEAVE_ROW_MAJOR, source_row = 0, source_col = 0, reserved(9) = 0
  end type

  public :: rankweave_error_message, rankweave_version, rankweave_init, rankweave_destroy, rankweave_rank, &
    rankweave_size, rankweave_device_number, rankweave_set_stream, rankweave_alloc, rankweave_free, rankweave_copy, &
    rankweave_plan_load, rankweave_plan_bind, rankweave_plan_destroy, rankweave_all_to_allv, rankweave_group_create, &
    rankweave_group_send, rankweave_group_recv, rankweave_group_broadcast, rankweave_group_all_reduce, &
    rankweave_group_all_to_allv, rankweave_group_start, rankweave_group_test, rankweave_group_wait, &
    rankweave_group_destroy, rankweave_local_shape, rankweave_gemm, rankweave_dataset_shape, rankweave_read, &
    rankweave_write, rankweave_run_job

  interface
    integer(c_int) function c_init_fortran(comm, options, context) bind(c, name="rankweave_init_fortran")
      import
      integer(c_int), value :: comm
      character(kind=c_char), intent(in) :: options(*)
      type(c_ptr), intent(out) :: context
    end function

    integer(c_int) function rankweave_destroy(context) bind(c)
      import
      type(c_ptr), value :: context
    end function

    integer(c_int) function rankweave_rank(context, rank) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), intent(out) :: rank
    end function

    integer(c_int) function rankweave_size(context, size) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), intent(out) :: size
    end function

    integer(c_int) function rankweave_device_number(context, device) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), intent(out) :: device
    end function

    integer(c_int) function rankweave_set_stream(context, stream) bind(c)
      import
      type(c_ptr), value :: context, stream
    end function

    integer(c_int) function rankweave_alloc(context, bytes, memory, data) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int64_t), value :: bytes
      integer(c_int), value :: memory
      type(c_ptr), intent(out) :: data
    end function

    integer(c_int) function rankweave_free(context, data) bind(c)
      import
      type(c_ptr), value :: context, data
    end function

    integer(c_int) function rankweave_copy(context, to, from, bytes) bind(c)
      import
      type(c_ptr), value :: context, to, from
      integer(c_int64_t), value :: bytes
    end function

    integer(c_int) function c_plan_load(path, plan) bind(c, name="rankweave_plan_load")
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out) :: plan
    end function

    integer(c_int) function c_plan_bind(plan, name, value) bind(c, name="rankweave_plan_bind")
      import
      type(c_ptr), value :: plan
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t), value :: value
    end function

    integer(c_int) function rankweave_plan_destroy(plan) bind(c)
      import
      type(c_ptr), value :: plan
    end function

    integer(c_int) function rankweave_all_to_allv(context, plan, type, send, send_counts, send_offsets, recv, &
        recv_counts, recv_offsets) bind(c)
      import
      type(c_ptr), value :: context, plan, send, recv
      integer(c_int), value :: type
      integer(c_int64_t), intent(in) :: send_counts(*), recv_counts(*)
      integer(c_int64_t), intent(in), optional :: send_offsets(*), recv_offsets(*)
    end function

    integer(c_int) function rankweave_group_create(context, group) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), intent(out) :: group
    end function

    integer(c_int) function rankweave_group_send(group, peer, tag, type, data, count) bind(c)
      import
      type(c_ptr), value :: group, data
      integer(c_int), value :: peer, tag, type
      integer(c_int64_t), value :: count
    end function

    integer(c_int) function rankweave_group_recv(group, peer, tag, type, data, count) bind(c)
      import
      type(c_ptr), value :: group, data
      integer(c_int), value :: peer, tag, type
      integer(c_int64_t), value :: count
    end function

    integer(c_int) function rankweave_group_broadcast(group, root, type, data, count) bind(c)
      import
      type(c_ptr), value :: group, data
      integer(c_int), value :: root, type
      integer(c_int64_t), value :: count
    end function

    integer(c_int) function rankweave_group_all_reduce(group, reduction, type, data, count) bind(c)
      import
      type(c_ptr), value :: group, data
      integer(c_int), value :: reduction, type
      integer(c_int64_t), value :: count
    end function

    integer(c_int) function rankweave_group_all_to_allv(group, plan, type, send, send_counts, send_offsets, recv, &
        recv_counts, recv_offsets) bind(c)
      import
      type(c_ptr), value :: group, plan, send, recv
      integer(c_int), value :: type
      integer(c_int64_t), intent(in) :: send_counts(*), recv_counts(*)
      integer(c_int64_t), intent(in), optional :: send_offsets(*), recv_offsets(*)
    end function

    integer(c_int) function rankweave_group_start(group) bind(c)
      import
      type(c_ptr), value :: group
    end function

    integer(c_int) function rankweave_group_test(group, has_ended) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), intent(out) :: has_ended
    end function

    integer(c_int) function rankweave_group_wait(group) bind(c)
      import
      type(c_ptr), value :: group
    end function

    integer(c_int) function rankweave_group_destroy(group) bind(c)
      import
      type(c_ptr), value :: group
    end function

    integer(c_int) function rankweave_local_shape(context, matrix, rows, cols) bind(c)
      import
      type(c_ptr), value :: context
      type(rankweave_matrix), intent(in) :: matrix
      integer(c_int64_t), intent(out) :: rows, cols
    end function

    ! gfortran 12 passes the wrong byte for some characters by value, so these are integers.
    integer(c_int) function c_gemm(context, op_a, op_b, alpha, a, b, beta, c) bind(c, name="rankweave_gemm")
      import
      type(c_ptr), value :: context, alpha, beta
      integer(c_signed_char), value :: op_a, op_b
      type(rankweave_matrix), intent(in) :: a, b, c
    end function

    integer(c_int) function c_dataset_shape(context, path, dataset, rows, cols) bind(c, &
        name="rankweave_dataset_shape")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*), dataset(*)
      integer(c_int64_t), intent(out) :: rows, cols
    end function

    integer(c_int) function c_read(context, path, dataset, matrix) bind(c, name="rankweave_read")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*), dataset(*)
      type(rankweave_matrix), intent(in) :: matrix
    end function

    integer(c_int) function c_write(context, path, count, datasets, matrices) bind(c, name="rankweave_write")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      integer(c_int), value :: count
      type(c_ptr), intent(in) :: datasets(*)
      type(rankweave_matrix), intent(in) :: matrices(*)
    end function

    integer(c_int) function c_run_job(context, job, output) bind(c, name="rankweave_run_job")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: job(*)
      character(kind=c_char), intent(in), optional :: output(*)
    end function

    function c_error_message() bind(c, name="rankweave_error_message")
      import
      type(c_ptr) :: c_error_message
    end function

    function c_version() bind(c, name="rankweave_version")
      import
      type(c_ptr) :: c_version
    end function
  end interface

contains

  function from_c(start) result(text)
    type(c_ptr), intent(in) :: start
    character(:), allocatable :: text
    character(kind=c_char), pointer :: letters(:)
    integer :: length
    call c_f_pointer(start, letters, [huge(0)])
    length = 0
    do while (letters(length + 1) /= c_null_char)
      length = length + 1
    end do
    allocate (character(length) :: text)
    text = transfer(letters(:length), text)
  end function

  function to_c(text)
    character(*), intent(in) :: text
    character(:, c_char), allocatable :: to_c
    to_c = trim(text)//c_null_char
  end function

  function rankweave_error_message() result(text)
    character(:), allocatable :: text
    text = from_c(c_error_message())
  end function

  function rankweave_version() result(text)
    character(:), allocatable :: text
    text = from_c(c_version())
  end function

  integer(c_int) function rankweave_init(comm, context, options) result(status)
    integer, intent(in) :: comm
    type(c_ptr), intent(out) :: context
    character(*), intent(in), optional :: options
    if (present(options)) then
      status = c_init_fortran(int(comm, c_int), to_c(options), context)
    else
      status = c_init_fortran(int(comm, c_int), c_null_char, context)
    end if
  end function

  integer(c_int) function rankweave_plan_load(path, plan) result(status)
    character(*), intent(in) :: path
    type(c_ptr), intent(out) :: plan
    status = c_plan_load(to_c(path), plan)
  end function

  integer(c_int) function rankweave_plan_bind(plan, name, value) result(status)
    type(c_ptr), intent(in) :: plan
    character(*), intent(in) :: name
    integer(c_int64_t), intent(in) :: value
    status = c_plan_bind(plan, to_c(name), value)
  end function

  ! Puts a number into `room` in the given type, and returns its address; or null, which is refused, if that would lose its
  ! imaginary part.
  type(c_ptr) function factor(number, type, room)
    class(*), intent(in) :: number
    integer(c_int), intent(in) :: type
    complex(c_double_complex), intent(out), target :: room
    factor = c_null_ptr
    select type (number)
    type is (integer); room = cmplx(number, kind=c_double)
    type is (real(c_float)); room = cmplx(number, kind=c_double)
    type is (real(c_double)); room = cmplx(number, kind=c_double)
    type is (complex(c_float_complex)); room = cmplx(number, kind=c_double)
    type is (complex(c_double_complex)); room = number
    class default; return
    end select
    if (abs(aimag(room)) > 0 .and. any(type == [RANKWEAVE_F32, RANKWEAVE_F64])) return
    ! The real part comes first in memory, so a real type needs no case of its own.
    if (any(type == [RANKWEAVE_F32, RANKWEAVE_C64])) room = transfer([cmplx(room, kind=c_float), (0.0, 0.0)], room)
    factor = c_loc(room)
  end function

  ! An op is the first letter of its string. The factors may be integer, real or complex, and are converted.
  integer(c_int) function rankweave_gemm(context, op_a, op_b, alpha, a, b, beta, c) result(status)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: op_a, op_b
    class(*), intent(in) :: alpha, beta
    type(rankweave_matrix), intent(in) :: a, b, c
    complex(c_double_complex), target :: room(2)
    status = c_gemm(context, transfer(op_a//" ", 0_c_signed_char), transfer(op_b//" ", 0_c_signed_char), &
                    factor(alpha, c%type, room(1)), a, b, factor(beta, c%type, room(2)), c)
  end function

  integer(c_int) function rankweave_dataset_shape(context, path, dataset, rows, cols) result(status)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path, dataset
    integer(c_int64_t), intent(out) :: rows, cols
    status = c_dataset_shape(context, to_c(path), to_c(dataset), rows, cols)
  end function

  integer(c_int) function rankweave_read(context, path, dataset, matrix) result(status)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path, dataset
    type(rankweave_matrix), intent(in) :: matrix
    status = c_read(context, to_c(path), to_c(dataset), matrix)
  end function

  ! One name for each matrix.
  integer(c_int) function rankweave_write(context, path, datasets, matrices) result(status)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path, datasets(:)
    type(rankweave_matrix), intent(in) :: matrices(:)
    character(kind=c_char), target :: names(len(datasets) + 1, size(datasets))
    type(c_ptr) :: starts(size(matrices))
    integer :: i
    starts = c_null_ptr
    ! If the numbers differ, the names stay null, and all ranks are refused.
    do i = 1, merge(size(datasets), 0, size(datasets) == size(matrices))
      names(:len_trim(datasets(i)) + 1, i) = transfer(to_c(datasets(i)), names(:, i))
      starts(i) = c_loc(names(1, i))
    end do
    status = c_write(context, to_c(path), int(size(matrices), c_int), starts, matrices)
  end function

  integer(c_int) function rankweave_run_job(context, job, output) result(status)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: job
    character(*), intent(in), optional :: output
    if (present(output)) then
      status = c_run_job(context, to_c(job), to_c(output))
    else
      status = c_run_job(context, to_c(job))
    end if
  end function

end module
