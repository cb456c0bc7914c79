! Rankweave for Fortran: the functions of rankweave.h, which describes them. Compile it with your program.
!
! Strings are Fortran's own, a communicator is its integer handle (comm%mpi_val with mpi_f08), and arguments that C takes
! as null are optional. Handles are c_ptr. Ranks and offsets count from 0.
!
! Data is passed in one of two ways:
!
! - As in C, with a type, a c_ptr and a count. The pointer is c_loc(array), or what rankweave_alloc gave.
! - As a real, complex or integer scalar, array or array section. The type and the counts of whole arrays are then left
!   out. A group uses the array where it lies, so that must be a target or a pointer.
!
! So must the piece of a distributed array. Its first index is axis 0, so a(i, j, k) is h5py's [i-1, j-1, k-1].
!
! scripts/generate_fortran.py writes this file. Change rankweave.h or apps/capi/module.f90.in instead.
module rankweave
  use, intrinsic :: iso_c_binding
  implicit none
  private

  integer(c_int), parameter, public :: RANKWEAVE_OK = 0
  integer(c_int), parameter, public :: RANKWEAVE_INVALID = 1
  integer(c_int), parameter, public :: RANKWEAVE_UNAVAILABLE = 2
  integer(c_int), parameter, public :: RANKWEAVE_OUT_OF_MEMORY = 3
  integer(c_int), parameter, public :: RANKWEAVE_TIMEOUT = 4
  integer(c_int), parameter, public :: RANKWEAVE_CANCELLED = 5
  integer(c_int), parameter, public :: RANKWEAVE_POISONED = 6
  integer(c_int), parameter, public :: RANKWEAVE_IO = 7
  integer(c_int), parameter, public :: RANKWEAVE_VERIFICATION = 8
  integer(c_int), parameter, public :: RANKWEAVE_INTERNAL = 9
  integer(c_int), parameter, public :: RANKWEAVE_F32 = 1
  integer(c_int), parameter, public :: RANKWEAVE_F64 = 2
  integer(c_int), parameter, public :: RANKWEAVE_C64 = 3
  integer(c_int), parameter, public :: RANKWEAVE_C128 = 4
  integer(c_int), parameter, public :: RANKWEAVE_I32 = 5
  integer(c_int), parameter, public :: RANKWEAVE_I64 = 6
  integer(c_int), parameter, public :: RANKWEAVE_BYTE = 7
  integer(c_int), parameter, public :: RANKWEAVE_I8 = 8
  integer(c_int), parameter, public :: RANKWEAVE_I16 = 9
  integer(c_int), parameter, public :: RANKWEAVE_U8 = 7
  integer(c_int), parameter, public :: RANKWEAVE_U16 = 10
  integer(c_int), parameter, public :: RANKWEAVE_U32 = 11
  integer(c_int), parameter, public :: RANKWEAVE_U64 = 12
  integer(c_int), parameter, public :: RANKWEAVE_F16 = 13
  integer(c_int), parameter, public :: RANKWEAVE_BF16 = 14
  integer(c_int), parameter, public :: RANKWEAVE_STRIDED = 256
  integer(c_int), parameter, public :: RANKWEAVE_MAX_DIMENSIONS = 15
  integer(c_int), parameter, public :: RANKWEAVE_HOST = 1
  integer(c_int), parameter, public :: RANKWEAVE_DEVICE = 2
  integer(c_int), parameter, public :: RANKWEAVE_SUM = 1
  integer(c_int), parameter, public :: RANKWEAVE_PRODUCT = 2
  integer(c_int), parameter, public :: RANKWEAVE_MIN = 3
  integer(c_int), parameter, public :: RANKWEAVE_MAX = 4
  integer(c_int), parameter, public :: RANKWEAVE_ROW_MAJOR = 0
  integer(c_int), parameter, public :: RANKWEAVE_COLUMN_MAJOR = 1
  integer(c_int), parameter, public :: RANKWEAVE_TRANSPORT_AUTO = 0
  integer(c_int), parameter, public :: RANKWEAVE_TRANSPORT_IPC = 1
  integer(c_int), parameter, public :: RANKWEAVE_TRANSPORT_MPI = 2
  integer(c_int), parameter, public :: RANKWEAVE_TRANSPORT_NCCL = 3

  type, bind(c), public :: rankweave_section
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: dimensions = 0
    integer(c_int64_t) :: shape(RANKWEAVE_MAX_DIMENSIONS) = 0
    integer(c_int64_t) :: strides(RANKWEAVE_MAX_DIMENSIONS) = 0
  end type

  type, bind(c), public :: rankweave_counters
    integer(c_int64_t) :: operations = 0
    integer(c_int64_t) :: messages = 0
    integer(c_int64_t) :: control_messages = 0
    integer(c_int64_t) :: launches = 0
    integer(c_int64_t) :: synchronisations = 0
    integer(c_int64_t) :: bytes_sent = 0
    integer(c_int64_t) :: reserved(10) = 0
  end type

  type, bind(c), public :: rankweave_matrix
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: rows = 0, cols = 0
    integer(c_int64_t) :: block_rows = 0, block_cols = 0
    integer(c_int64_t) :: row_offset = 0, col_offset = 0
    integer(c_int64_t) :: ld = 0
    integer(c_int) :: type = 0
    integer(c_int) :: storage = RANKWEAVE_COLUMN_MAJOR
    integer(c_int) :: grid_rows = 0, grid_cols = 0
    integer(c_int) :: grid_order = 0
    integer(c_int) :: source_row = 0, source_col = 0
    integer(c_int) :: reserved(9) = 0
  end type

  interface
    type(c_ptr) function c_error_message() bind(c, name="rankweave_error_message")
      import
    end function
  end interface

  interface
    type(c_ptr) function c_version() bind(c, name="rankweave_version")
      import
    end function
  end interface

  interface
    integer(c_int) function c_init_fortran(comm, options, context) bind(c, name="rankweave_init_fortran")
      import
      integer(c_int), value :: comm
      character(kind=c_char), intent(in), optional :: options(*)
      type(c_ptr), intent(out), target :: context
    end function
  end interface

  interface
    integer(c_int) function rankweave_split(context, color, key, part) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: color
      integer(c_int), value :: key
      type(c_ptr), intent(out), target :: part
    end function
  end interface

  interface
    integer(c_int) function rankweave_destroy(context) bind(c)
      import
      type(c_ptr), value :: context
    end function
  end interface

  interface
    integer(c_int) function rankweave_rank(context, rank) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), intent(out), target :: rank
    end function
  end interface

  interface
    integer(c_int) function rankweave_size(context, size) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), intent(out), target :: size
    end function
  end interface

  interface
    integer(c_int) function rankweave_device_number(context, device) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), intent(out), target :: device
    end function
  end interface

  interface
    integer(c_int) function rankweave_set_stream(context, stream) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: stream
    end function
  end interface

  interface
    integer(c_int) function rankweave_read_counters(context, counters) bind(c)
      import
      type(c_ptr), value :: context
      type(rankweave_counters), intent(out), target :: counters
    end function
  end interface

  interface
    integer(c_int) function rankweave_start_trace(context) bind(c)
      import
      type(c_ptr), value :: context
    end function
  end interface

  interface
    integer(c_int) function c_write_trace(context, path) bind(c, name="rankweave_write_trace")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
    end function
  end interface

  interface
    integer(c_int) function rankweave_alloc(context, bytes, memory, data) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int64_t), value :: bytes
      integer(c_int), value :: memory
      type(c_ptr), intent(out), target :: data
    end function
  end interface

  interface
    integer(c_int) function rankweave_free(context, data) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: data
    end function
  end interface

  interface
    integer(c_int) function rankweave_copy(context, to, from, bytes) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: to
      type(c_ptr), value :: from
      integer(c_int64_t), value :: bytes
    end function
  end interface

  interface
    integer(c_int) function rankweave_free_idle_memory(context) bind(c)
      import
      type(c_ptr), value :: context
    end function
  end interface

  interface
    integer(c_int) function c_plan_load(path, plan) bind(c, name="rankweave_plan_load")
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out), target :: plan
    end function
  end interface

  interface
    integer(c_int) function c_plan_parse(json, plan) bind(c, name="rankweave_plan_parse")
      import
      character(kind=c_char), intent(in) :: json(*)
      type(c_ptr), intent(out), target :: plan
    end function
  end interface

  interface
    integer(c_int) function c_plan_bind(plan, name, value) bind(c, name="rankweave_plan_bind")
      import
      type(c_ptr), value :: plan
      character(kind=c_char), intent(in) :: name(*)
      integer(c_int64_t), value :: value
    end function
  end interface

  interface
    integer(c_int) function rankweave_plan_recv_count(plan, ranks, send_count, recv_count) bind(c)
      import
      type(c_ptr), value :: plan
      integer(c_int), value :: ranks
      integer(c_int64_t), value :: send_count
      integer(c_int64_t), intent(out), target :: recv_count
    end function
  end interface

  interface
    integer(c_int) function rankweave_plan_destroy(plan) bind(c)
      import
      type(c_ptr), value :: plan
    end function
  end interface

  interface
    integer(c_int) function rankweave_barrier(context) bind(c)
      import
      type(c_ptr), value :: context
    end function
  end interface

  interface
    integer(c_int) function c_agree(context, status, message) bind(c, name="rankweave_agree")
      import
      type(c_ptr), value :: context
      integer(c_int), value :: status
      character(kind=c_char), intent(in), optional :: message(*)
    end function
  end interface

  interface rankweave_broadcast
    integer(c_int) function rankweave_broadcast(context, root, type, data, count) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: root
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure broadcast_f32, broadcast_f64, broadcast_c64, broadcast_c128, broadcast_i8, broadcast_i16, &
        broadcast_i32, broadcast_i64
  end interface

  interface rankweave_all_reduce
    integer(c_int) function rankweave_all_reduce(context, reduction, type, data, count) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: reduction
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure all_reduce_f32, all_reduce_f64, all_reduce_c64, all_reduce_c128, all_reduce_i8, all_reduce_i16, &
        all_reduce_i32, all_reduce_i64
  end interface

  interface rankweave_reduce
    integer(c_int) function rankweave_reduce(context, root, reduction, type, data, count) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: root
      integer(c_int), value :: reduction
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure reduce_f32, reduce_f64, reduce_c64, reduce_c128, reduce_i8, reduce_i16, reduce_i32, reduce_i64
  end interface

  interface rankweave_reduce_scatter
    integer(c_int) function rankweave_reduce_scatter(context, reduction, type, send, counts, recv) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: reduction
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), intent(in) :: counts(*)
      type(c_ptr), value :: recv
    end function
    module procedure reduce_scatter_f32, reduce_scatter_f64, reduce_scatter_c64, reduce_scatter_c128, reduce_scatter_i8, &
        reduce_scatter_i16, reduce_scatter_i32, reduce_scatter_i64
  end interface

  interface rankweave_all_gather
    integer(c_int) function rankweave_all_gather(context, type, send, count, recv) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: count
      type(c_ptr), value :: recv
    end function
    module procedure all_gather_f32, all_gather_f64, all_gather_c64, all_gather_c128, all_gather_i8, all_gather_i16, &
        all_gather_i32, all_gather_i64
  end interface

  interface rankweave_all_gatherv
    integer(c_int) function rankweave_all_gatherv(context, type, send, count, recv, recv_counts, recv_offsets) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: count
      type(c_ptr), value :: recv
      integer(c_int64_t), intent(in) :: recv_counts(*)
      integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    end function
    module procedure all_gatherv_f32, all_gatherv_f64, all_gatherv_c64, all_gatherv_c128, all_gatherv_i8, &
        all_gatherv_i16, all_gatherv_i32, all_gatherv_i64
  end interface

  interface rankweave_all_to_allv
    integer(c_int) function rankweave_all_to_allv(context, plan, type, send, send_counts, send_offsets, recv, &
        recv_counts, recv_offsets) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: plan
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), intent(in) :: send_counts(*)
      integer(c_int64_t), intent(in), optional :: send_offsets(*)
      type(c_ptr), value :: recv
      integer(c_int64_t), intent(in) :: recv_counts(*)
      integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    end function
    module procedure all_to_allv_f32, all_to_allv_f64, all_to_allv_c64, all_to_allv_c128, all_to_allv_i8, &
        all_to_allv_i16, all_to_allv_i32, all_to_allv_i64
  end interface

  interface rankweave_run_plan
    integer(c_int) function rankweave_run_plan(context, plan, type, send, send_count, recv, recv_count) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: plan
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: send_count
      type(c_ptr), value :: recv
      integer(c_int64_t), value :: recv_count
    end function
    module procedure run_plan_f32, run_plan_f64, run_plan_c64, run_plan_c128, run_plan_i8, run_plan_i16, run_plan_i32, &
        run_plan_i64
  end interface

  interface
    integer(c_int) function rankweave_discover(context, send_counts, recv_counts) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int64_t), intent(in) :: send_counts(*)
      integer(c_int64_t), intent(out), target :: recv_counts(*)
    end function
  end interface

  interface rankweave_all_to_allv_discover
    integer(c_int) function rankweave_all_to_allv_discover(context, type, send, send_counts, send_offsets, arrived, &
        recv_counts) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), intent(in) :: send_counts(*)
      integer(c_int64_t), intent(in), optional :: send_offsets(*)
      type(c_ptr), intent(out), target :: arrived
      integer(c_int64_t), intent(out), target :: recv_counts(*)
    end function
    module procedure all_to_allv_discover_f32, all_to_allv_discover_f64, all_to_allv_discover_c64, &
        all_to_allv_discover_c128, all_to_allv_discover_i8, all_to_allv_discover_i16, all_to_allv_discover_i32, &
        all_to_allv_discover_i64
  end interface

  interface rankweave_route_rows
    integer(c_int) function rankweave_route_rows(context, type, send, rows, width, destinations, arrived, recv_rows, &
        trail) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: rows
      integer(c_int64_t), value :: width
      integer(c_int), intent(in) :: destinations(*)
      type(c_ptr), intent(out), target :: arrived
      integer(c_int64_t), intent(out), target :: recv_rows(*)
      type(c_ptr), intent(out), target, optional :: trail
    end function
    module procedure route_rows_f32, route_rows_f64, route_rows_c64, route_rows_c128, route_rows_i8, route_rows_i16, &
        route_rows_i32, route_rows_i64
  end interface

  interface rankweave_route_back
    integer(c_int) function rankweave_route_back(context, trail, type, send, width, recv) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: trail
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: width
      type(c_ptr), value :: recv
    end function
    module procedure route_back_f32, route_back_f64, route_back_c64, route_back_c128, route_back_i8, route_back_i16, &
        route_back_i32, route_back_i64
  end interface

  interface
    integer(c_int) function rankweave_trail_destroy(trail) bind(c)
      import
      type(c_ptr), value :: trail
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_create(context, group) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), intent(out), target :: group
    end function
  end interface

  interface rankweave_group_send
    integer(c_int) function rankweave_group_send(group, peer, tag, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: peer
      integer(c_int), value :: tag
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_send_f32, group_send_f64, group_send_c64, group_send_c128, group_send_i8, group_send_i16, &
        group_send_i32, group_send_i64
  end interface

  interface rankweave_group_recv
    integer(c_int) function rankweave_group_recv(group, peer, tag, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: peer
      integer(c_int), value :: tag
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_recv_f32, group_recv_f64, group_recv_c64, group_recv_c128, group_recv_i8, group_recv_i16, &
        group_recv_i32, group_recv_i64
  end interface

  interface rankweave_group_recv_up_to
    integer(c_int) function rankweave_group_recv_up_to(group, peer, tag, type, data, count, received) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: peer
      integer(c_int), value :: tag
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
      integer(c_int64_t), intent(out), target :: received
    end function
    module procedure group_recv_up_to_f32, group_recv_up_to_f64, group_recv_up_to_c64, group_recv_up_to_c128, &
        group_recv_up_to_i8, group_recv_up_to_i16, group_recv_up_to_i32, group_recv_up_to_i64
  end interface

  interface
    integer(c_int) function rankweave_group_barrier(group) bind(c)
      import
      type(c_ptr), value :: group
    end function
  end interface

  interface rankweave_group_broadcast
    integer(c_int) function rankweave_group_broadcast(group, root, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: root
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_broadcast_f32, group_broadcast_f64, group_broadcast_c64, group_broadcast_c128, &
        group_broadcast_i8, group_broadcast_i16, group_broadcast_i32, group_broadcast_i64
  end interface

  interface rankweave_group_all_reduce
    integer(c_int) function rankweave_group_all_reduce(group, reduction, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: reduction
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_all_reduce_f32, group_all_reduce_f64, group_all_reduce_c64, group_all_reduce_c128, &
        group_all_reduce_i8, group_all_reduce_i16, group_all_reduce_i32, group_all_reduce_i64
  end interface

  interface rankweave_group_reduce
    integer(c_int) function rankweave_group_reduce(group, root, reduction, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: root
      integer(c_int), value :: reduction
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_reduce_f32, group_reduce_f64, group_reduce_c64, group_reduce_c128, group_reduce_i8, &
        group_reduce_i16, group_reduce_i32, group_reduce_i64
  end interface

  interface rankweave_group_reduce_scatter
    integer(c_int) function rankweave_group_reduce_scatter(group, reduction, type, send, counts, recv) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: reduction
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), intent(in) :: counts(*)
      type(c_ptr), value :: recv
    end function
    module procedure group_reduce_scatter_f32, group_reduce_scatter_f64, group_reduce_scatter_c64, &
        group_reduce_scatter_c128, group_reduce_scatter_i8, group_reduce_scatter_i16, group_reduce_scatter_i32, &
        group_reduce_scatter_i64
  end interface

  interface rankweave_group_all_gather
    integer(c_int) function rankweave_group_all_gather(group, type, send, count, recv) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: count
      type(c_ptr), value :: recv
    end function
    module procedure group_all_gather_f32, group_all_gather_f64, group_all_gather_c64, group_all_gather_c128, &
        group_all_gather_i8, group_all_gather_i16, group_all_gather_i32, group_all_gather_i64
  end interface

  interface rankweave_group_all_gatherv
    integer(c_int) function rankweave_group_all_gatherv(group, type, send, count, recv, recv_counts, recv_offsets) &
        bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: count
      type(c_ptr), value :: recv
      integer(c_int64_t), intent(in) :: recv_counts(*)
      integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    end function
    module procedure group_all_gatherv_f32, group_all_gatherv_f64, group_all_gatherv_c64, group_all_gatherv_c128, &
        group_all_gatherv_i8, group_all_gatherv_i16, group_all_gatherv_i32, group_all_gatherv_i64
  end interface

  interface rankweave_group_all_to_allv
    integer(c_int) function rankweave_group_all_to_allv(group, plan, type, send, send_counts, send_offsets, recv, &
        recv_counts, recv_offsets) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: plan
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), intent(in) :: send_counts(*)
      integer(c_int64_t), intent(in), optional :: send_offsets(*)
      type(c_ptr), value :: recv
      integer(c_int64_t), intent(in) :: recv_counts(*)
      integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    end function
    module procedure group_all_to_allv_f32, group_all_to_allv_f64, group_all_to_allv_c64, group_all_to_allv_c128, &
        group_all_to_allv_i8, group_all_to_allv_i16, group_all_to_allv_i32, group_all_to_allv_i64
  end interface

  interface rankweave_group_run_plan
    integer(c_int) function rankweave_group_run_plan(group, plan, type, send, send_count, recv, recv_count) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: plan
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: send_count
      type(c_ptr), value :: recv
      integer(c_int64_t), value :: recv_count
    end function
    module procedure group_run_plan_f32, group_run_plan_f64, group_run_plan_c64, group_run_plan_c128, group_run_plan_i8, &
        group_run_plan_i16, group_run_plan_i32, group_run_plan_i64
  end interface

  interface rankweave_group_all_to_allv_discover
    integer(c_int) function rankweave_group_all_to_allv_discover(group, type, send, send_counts, send_offsets, arrived, &
        recv_counts) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), intent(in) :: send_counts(*)
      integer(c_int64_t), intent(in), optional :: send_offsets(*)
      type(c_ptr), intent(out), target :: arrived
      integer(c_int64_t), intent(out), target :: recv_counts(*)
    end function
    module procedure group_all_to_allv_discover_f32, group_all_to_allv_discover_f64, group_all_to_allv_discover_c64, &
        group_all_to_allv_discover_c128, group_all_to_allv_discover_i8, group_all_to_allv_discover_i16, &
        group_all_to_allv_discover_i32, group_all_to_allv_discover_i64
  end interface

  interface rankweave_group_route_rows
    integer(c_int) function rankweave_group_route_rows(group, type, send, rows, width, destinations, arrived, recv_rows, &
        trail) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: rows
      integer(c_int64_t), value :: width
      integer(c_int), intent(in) :: destinations(*)
      type(c_ptr), intent(out), target :: arrived
      integer(c_int64_t), intent(out), target :: recv_rows(*)
      type(c_ptr), intent(out), target, optional :: trail
    end function
    module procedure group_route_rows_f32, group_route_rows_f64, group_route_rows_c64, group_route_rows_c128, &
        group_route_rows_i8, group_route_rows_i16, group_route_rows_i32, group_route_rows_i64
  end interface

  interface rankweave_group_route_back
    integer(c_int) function rankweave_group_route_back(group, trail, type, send, width, recv) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: trail
      integer(c_int), value :: type
      type(c_ptr), value :: send
      integer(c_int64_t), value :: width
      type(c_ptr), value :: recv
    end function
    module procedure group_route_back_f32, group_route_back_f64, group_route_back_c64, group_route_back_c128, &
        group_route_back_i8, group_route_back_i16, group_route_back_i32, group_route_back_i64
  end interface

  interface
    integer(c_int) function rankweave_group_bind(group, plan) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: plan
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_custom(group, start, test, cancel, state) bind(c)
      import
      type(c_ptr), value :: group
      type(c_funptr), value :: start
      type(c_funptr), value :: test
      type(c_funptr), value :: cancel
      type(c_ptr), value :: state
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_prepare(group) bind(c)
      import
      type(c_ptr), value :: group
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_enqueue(group, stream) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: stream
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_start(group) bind(c)
      import
      type(c_ptr), value :: group
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_test(group, has_ended) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), intent(out), target :: has_ended
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_wait(group) bind(c)
      import
      type(c_ptr), value :: group
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_wait_timeout(group, seconds, has_ended) bind(c)
      import
      type(c_ptr), value :: group
      real(c_double), value :: seconds
      integer(c_int), intent(out), target :: has_ended
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_cancel(group) bind(c)
      import
      type(c_ptr), value :: group
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_destroy(group) bind(c)
      import
      type(c_ptr), value :: group
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_all_to_allv_counted(group, type, width, send, send_capacity, send_counts, &
        recv, recv_capacity, recv_counts) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: type
      integer(c_int64_t), value :: width
      type(c_ptr), value :: send
      integer(c_int64_t), value :: send_capacity
      type(c_ptr), value :: send_counts
      type(c_ptr), value :: recv
      integer(c_int64_t), value :: recv_capacity
      type(c_ptr), value :: recv_counts
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_dispatch(group, experts, choices, type, width, tokens, token_count, id_type, &
        expert_ids, rows, capacity, counts) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: experts
      integer(c_int), value :: choices
      integer(c_int), value :: type
      integer(c_int64_t), value :: width
      type(c_ptr), value :: tokens
      integer(c_int64_t), value :: token_count
      integer(c_int), value :: id_type
      type(c_ptr), value :: expert_ids
      type(c_ptr), value :: rows
      integer(c_int64_t), value :: capacity
      type(c_ptr), value :: counts
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_combine(group, experts, choices, type, width, answers, capacity, id_type, &
        expert_ids, weights, sums, token_count) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: experts
      integer(c_int), value :: choices
      integer(c_int), value :: type
      integer(c_int64_t), value :: width
      type(c_ptr), value :: answers
      integer(c_int64_t), value :: capacity
      integer(c_int), value :: id_type
      type(c_ptr), value :: expert_ids
      type(c_ptr), value :: weights
      type(c_ptr), value :: sums
      integer(c_int64_t), value :: token_count
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_connect(group, peer, tag, transport, connection) bind(c)
      import
      type(c_ptr), value :: group
      integer(c_int), value :: peer
      integer(c_int), value :: tag
      integer(c_int), value :: transport
      type(c_ptr), intent(out), target :: connection
    end function
  end interface

  interface
    integer(c_int) function rankweave_connection_destroy(connection) bind(c)
      import
      type(c_ptr), value :: connection
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_send_memory(group, connection, buffer) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: connection
      type(c_ptr), value :: buffer
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_recv_memory(group, connection, remote) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: connection
      type(c_ptr), intent(out), target :: remote
    end function
  end interface

  interface
    integer(c_int) function rankweave_remote_size(remote, bytes) bind(c)
      import
      type(c_ptr), value :: remote
      integer(c_int64_t), intent(out), target :: bytes
    end function
  end interface

  interface
    integer(c_int) function rankweave_remote_destroy(remote) bind(c)
      import
      type(c_ptr), value :: remote
    end function
  end interface

  interface rankweave_group_put
    integer(c_int) function rankweave_group_put(group, remote, offset, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: remote
      integer(c_int64_t), value :: offset
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_put_f32, group_put_f64, group_put_c64, group_put_c128, group_put_i8, group_put_i16, &
        group_put_i32, group_put_i64
  end interface

  interface rankweave_group_get
    integer(c_int) function rankweave_group_get(group, remote, offset, type, data, count) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: remote
      integer(c_int64_t), value :: offset
      integer(c_int), value :: type
      type(c_ptr), value :: data
      integer(c_int64_t), value :: count
    end function
    module procedure group_get_f32, group_get_f64, group_get_c64, group_get_c128, group_get_i8, group_get_i16, &
        group_get_i32, group_get_i64
  end interface

  interface
    integer(c_int) function rankweave_group_signal(group, connection) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: connection
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_wait_signal(group, connection) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: connection
    end function
  end interface

  interface
    integer(c_int) function rankweave_local_shape(context, matrix, rows, cols) bind(c)
      import
      type(c_ptr), value :: context
      type(rankweave_matrix), intent(in) :: matrix
      integer(c_int64_t), intent(out), target :: rows
      integer(c_int64_t), intent(out), target :: cols
    end function
  end interface

  interface
    integer(c_int) function c_gemm(context, op_a, op_b, alpha, a, b, beta, c) bind(c, name="rankweave_gemm")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: op_a
      integer(c_signed_char), value :: op_b
      type(c_ptr), value :: alpha
      type(rankweave_matrix), intent(in) :: a
      type(rankweave_matrix), intent(in) :: b
      type(c_ptr), value :: beta
      type(rankweave_matrix), intent(in) :: c
    end function
  end interface

  interface
    integer(c_int) function c_gemm_with(context, op_a, op_b, alpha, a, b, beta, c, options, residual) bind(c, &
        name="rankweave_gemm_with")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: op_a
      integer(c_signed_char), value :: op_b
      type(c_ptr), value :: alpha
      type(rankweave_matrix), intent(in) :: a
      type(rankweave_matrix), intent(in) :: b
      type(c_ptr), value :: beta
      type(rankweave_matrix), intent(in) :: c
      character(kind=c_char), intent(in), optional :: options(*)
      real(c_double), intent(out), target, optional :: residual
    end function
  end interface

  interface
    integer(c_int) function c_syrk(context, triangle, op, alpha, a, beta, c, options) bind(c, name="rankweave_syrk")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: triangle
      integer(c_signed_char), value :: op
      type(c_ptr), value :: alpha
      type(rankweave_matrix), intent(in) :: a
      type(c_ptr), value :: beta
      type(rankweave_matrix), intent(in) :: c
      character(kind=c_char), intent(in), optional :: options(*)
    end function
  end interface

  interface
    integer(c_int) function c_herk(context, triangle, op, alpha, a, beta, c, options) bind(c, name="rankweave_herk")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: triangle
      integer(c_signed_char), value :: op
      type(c_ptr), value :: alpha
      type(rankweave_matrix), intent(in) :: a
      type(c_ptr), value :: beta
      type(rankweave_matrix), intent(in) :: c
      character(kind=c_char), intent(in), optional :: options(*)
    end function
  end interface

  interface
    integer(c_int) function c_symm(context, side, triangle, alpha, a, b, beta, c, options) bind(c, &
        name="rankweave_symm")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: side
      integer(c_signed_char), value :: triangle
      type(c_ptr), value :: alpha
      type(rankweave_matrix), intent(in) :: a
      type(rankweave_matrix), intent(in) :: b
      type(c_ptr), value :: beta
      type(rankweave_matrix), intent(in) :: c
      character(kind=c_char), intent(in), optional :: options(*)
    end function
  end interface

  interface
    integer(c_int) function c_hemm(context, side, triangle, alpha, a, b, beta, c, options) bind(c, &
        name="rankweave_hemm")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: side
      integer(c_signed_char), value :: triangle
      type(c_ptr), value :: alpha
      type(rankweave_matrix), intent(in) :: a
      type(rankweave_matrix), intent(in) :: b
      type(c_ptr), value :: beta
      type(rankweave_matrix), intent(in) :: c
      character(kind=c_char), intent(in), optional :: options(*)
    end function
  end interface

  interface
    type(c_ptr) function c_gemm_report() bind(c, name="rankweave_gemm_report")
      import
    end function
  end interface

  interface
    integer(c_int) function rankweave_gemm_moduli(moduli) bind(c)
      import
      integer(c_int), intent(out), target :: moduli
    end function
  end interface

  interface
    integer(c_int) function c_redistribute(context, op, from, to) bind(c, name="rankweave_redistribute")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: op
      type(rankweave_matrix), intent(in) :: from
      type(rankweave_matrix), intent(in) :: to
    end function
  end interface

  interface
    integer(c_int) function rankweave_even_part(length, parts, part, start, count) bind(c)
      import
      integer(c_int64_t), value :: length
      integer(c_int), value :: parts
      integer(c_int), value :: part
      integer(c_int64_t), intent(out), target :: start
      integer(c_int64_t), intent(out), target :: count
    end function
  end interface

  interface rankweave_array_create
    integer(c_int) function rankweave_array_create(context, type, piece, grid, ghosts, array) bind(c)
      import
      type(c_ptr), value :: context
      integer(c_int), value :: type
      type(rankweave_section), intent(in) :: piece
      integer(c_int), intent(in) :: grid(*)
      integer(c_int64_t), intent(in), optional :: ghosts(*)
      type(c_ptr), intent(out), target :: array
    end function
    module procedure array_create_f32, array_create_f64, array_create_c64, array_create_c128, array_create_i8, &
        array_create_i16, array_create_i32, array_create_i64
  end interface

  interface
    integer(c_int) function rankweave_array_of_matrix(context, matrix, array) bind(c)
      import
      type(c_ptr), value :: context
      type(rankweave_matrix), intent(in) :: matrix
      type(c_ptr), intent(out), target :: array
    end function
  end interface

  interface
    integer(c_int) function rankweave_array_describe(array, type, dimensions, sizes, starts) bind(c)
      import
      type(c_ptr), value :: array
      integer(c_int), intent(out), target :: type
      integer(c_int), intent(out), target :: dimensions
      integer(c_int64_t), intent(out), target, optional :: sizes(*)
      integer(c_int64_t), intent(out), target, optional :: starts(*)
    end function
  end interface

  interface
    integer(c_int) function rankweave_array_destroy(array) bind(c)
      import
      type(c_ptr), value :: array
    end function
  end interface

  interface
    integer(c_int) function rankweave_redistribute_array(context, from, axes, to) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: from
      integer(c_int), intent(in), optional :: axes(*)
      type(c_ptr), value :: to
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_redistribute_array(group, from, axes, to) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: from
      integer(c_int), intent(in), optional :: axes(*)
      type(c_ptr), value :: to
    end function
  end interface

  interface
    integer(c_int) function rankweave_exchange_halo(context, array, periodic) bind(c)
      import
      type(c_ptr), value :: context
      type(c_ptr), value :: array
      integer(c_int), intent(in) :: periodic(*)
    end function
  end interface

  interface
    integer(c_int) function rankweave_group_exchange_halo(group, array, periodic) bind(c)
      import
      type(c_ptr), value :: group
      type(c_ptr), value :: array
      integer(c_int), intent(in) :: periodic(*)
    end function
  end interface

  interface
    integer(c_int) function c_gemm_arrays(context, op_a, op_b, alpha, a, b, beta, c, options, residual) bind(c, &
        name="rankweave_gemm_arrays")
      import
      type(c_ptr), value :: context
      integer(c_signed_char), value :: op_a
      integer(c_signed_char), value :: op_b
      type(c_ptr), value :: alpha
      type(c_ptr), value :: a
      type(c_ptr), value :: b
      type(c_ptr), value :: beta
      type(c_ptr), value :: c
      character(kind=c_char), intent(in), optional :: options(*)
      real(c_double), intent(out), target, optional :: residual
    end function
  end interface

  interface
    integer(c_int) function c_file_begin(context, path, file) bind(c, name="rankweave_file_begin")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out), target :: file
    end function
  end interface

  interface
    integer(c_int) function c_file_with_array(file, dataset, array) bind(c, name="rankweave_file_with_array")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      type(c_ptr), value :: array
    end function
  end interface

  interface
    integer(c_int) function c_file_with_zeros(file, dataset, type, dimensions, shape) bind(c, &
        name="rankweave_file_with_zeros")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      integer(c_int), value :: type
      integer(c_int), value :: dimensions
      integer(c_int64_t), intent(in) :: shape(*)
    end function
  end interface

  interface
    integer(c_int) function c_file_with_real(file, dataset, value) bind(c, name="rankweave_file_with_real")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      real(c_double), value :: value
    end function
  end interface

  interface
    integer(c_int) function c_file_with_integer(file, dataset, value) bind(c, name="rankweave_file_with_integer")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      integer(c_int64_t), value :: value
    end function
  end interface

  interface
    integer(c_int) function c_file_with_slice(file, dataset, slice, array) bind(c, name="rankweave_file_with_slice")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      character(kind=c_char), intent(in), optional :: slice(*)
      type(c_ptr), value :: array
    end function
  end interface

  interface
    integer(c_int) function c_file_append(file, dataset, axis, array) bind(c, name="rankweave_file_append")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      integer(c_int), value :: axis
      type(c_ptr), value :: array
    end function
  end interface

  interface
    integer(c_int) function c_file_stack(file, dataset, array) bind(c, name="rankweave_file_stack")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      type(c_ptr), value :: array
    end function
  end interface

  interface
    integer(c_int) function c_file_stack_real(file, dataset, value) bind(c, name="rankweave_file_stack_real")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      real(c_double), value :: value
    end function
  end interface

  interface
    integer(c_int) function c_file_stack_integer(file, dataset, value) bind(c, name="rankweave_file_stack_integer")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: dataset(*)
      integer(c_int64_t), value :: value
    end function
  end interface

  interface
    integer(c_int) function rankweave_file_chunks(file, dimensions, shape) bind(c)
      import
      type(c_ptr), value :: file
      integer(c_int), value :: dimensions
      integer(c_int64_t), intent(in) :: shape(*)
    end function
  end interface

  interface
    integer(c_int) function rankweave_file_gzip(file, level) bind(c)
      import
      type(c_ptr), value :: file
      integer(c_int), value :: level
    end function
  end interface

  interface
    integer(c_int) function c_file_text_attribute(file, object, key, value) bind(c, &
        name="rankweave_file_text_attribute")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: object(*)
      character(kind=c_char), intent(in) :: key(*)
      character(kind=c_char), intent(in) :: value(*)
    end function
  end interface

  interface
    integer(c_int) function c_file_real_attribute(file, object, key, count, values) bind(c, &
        name="rankweave_file_real_attribute")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: object(*)
      character(kind=c_char), intent(in) :: key(*)
      integer(c_int64_t), value :: count
      real(c_double), intent(in) :: values(*)
    end function
  end interface

  interface
    integer(c_int) function c_file_integer_attribute(file, object, key, count, values) bind(c, &
        name="rankweave_file_integer_attribute")
      import
      type(c_ptr), value :: file
      character(kind=c_char), intent(in) :: object(*)
      character(kind=c_char), intent(in) :: key(*)
      integer(c_int64_t), value :: count
      integer(c_int64_t), intent(in) :: values(*)
    end function
  end interface

  interface
    integer(c_int) function rankweave_file_write(file) bind(c)
      import
      type(c_ptr), value :: file
    end function
  end interface

  interface
    integer(c_int) function rankweave_file_add(file) bind(c)
      import
      type(c_ptr), value :: file
    end function
  end interface

  interface
    integer(c_int) function rankweave_file_discard(file) bind(c)
      import
      type(c_ptr), value :: file
    end function
  end interface

  interface
    integer(c_int) function c_dataset_dims(context, path, dataset, dimensions, sizes) bind(c, &
        name="rankweave_dataset_dims")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: dataset(*)
      integer(c_int), intent(out), target :: dimensions
      integer(c_int64_t), intent(out), target, optional :: sizes(*)
    end function
  end interface

  interface
    integer(c_int) function c_read_array(context, path, dataset, slice, array) bind(c, name="rankweave_read_array")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: dataset(*)
      character(kind=c_char), intent(in), optional :: slice(*)
      type(c_ptr), value :: array
    end function
  end interface

  interface
    integer(c_int) function c_read_real(context, path, dataset, slice, value) bind(c, name="rankweave_read_real")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: dataset(*)
      character(kind=c_char), intent(in), optional :: slice(*)
      real(c_double), intent(out), target :: value
    end function
  end interface

  interface
    integer(c_int) function c_read_integer(context, path, dataset, slice, value) bind(c, name="rankweave_read_integer")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: dataset(*)
      character(kind=c_char), intent(in), optional :: slice(*)
      integer(c_int64_t), intent(out), target :: value
    end function
  end interface

  interface
    integer(c_int) function c_read_text_attribute(context, path, object, key, value) bind(c, &
        name="rankweave_read_text_attribute")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: object(*)
      character(kind=c_char), intent(in) :: key(*)
      type(c_ptr), intent(out) :: value
    end function
  end interface

  interface
    integer(c_int) function c_read_real_attribute(context, path, object, key, capacity, values, count) bind(c, &
        name="rankweave_read_real_attribute")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: object(*)
      character(kind=c_char), intent(in) :: key(*)
      integer(c_int64_t), value :: capacity
      real(c_double), intent(out), target :: values(*)
      integer(c_int64_t), intent(out), target :: count
    end function
  end interface

  interface
    integer(c_int) function c_read_integer_attribute(context, path, object, key, capacity, values, count) bind(c, &
        name="rankweave_read_integer_attribute")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: object(*)
      character(kind=c_char), intent(in) :: key(*)
      integer(c_int64_t), value :: capacity
      integer(c_int64_t), intent(out), target :: values(*)
      integer(c_int64_t), intent(out), target :: count
    end function
  end interface

  interface
    integer(c_int) function c_dataset_shape(context, path, dataset, rows, cols) bind(c, name="rankweave_dataset_shape")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: dataset(*)
      integer(c_int64_t), intent(out), target :: rows
      integer(c_int64_t), intent(out), target :: cols
    end function
  end interface

  interface
    integer(c_int) function c_read(context, path, dataset, matrix) bind(c, name="rankweave_read")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      character(kind=c_char), intent(in) :: dataset(*)
      type(rankweave_matrix), intent(in) :: matrix
    end function
  end interface

  interface
    integer(c_int) function c_write(context, path, count, datasets, matrices) bind(c, name="rankweave_write")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: path(*)
      integer(c_int), value :: count
      type(c_ptr), intent(in) :: datasets(*)
      type(rankweave_matrix), intent(in) :: matrices(*)
    end function
  end interface

  interface
    integer(c_int) function c_run_job(context, job, output) bind(c, name="rankweave_run_job")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: job(*)
      character(kind=c_char), intent(in), optional :: output(*)
    end function
  end interface

  interface
    integer(c_int) function c_run_job_with(context, job, output, options, resume, force) bind(c, &
        name="rankweave_run_job_with")
      import
      type(c_ptr), value :: context
      character(kind=c_char), intent(in) :: job(*)
      character(kind=c_char), intent(in), optional :: output(*)
      character(kind=c_char), intent(in), optional :: options(*)
      integer(c_int), value :: resume
      integer(c_int), value :: force
    end function
  end interface

  public :: rankweave_split, rankweave_destroy, rankweave_rank, rankweave_size, rankweave_device_number, &
      rankweave_set_stream, rankweave_read_counters, rankweave_start_trace, rankweave_write_trace, rankweave_alloc, &
      rankweave_free, rankweave_copy, rankweave_free_idle_memory, rankweave_plan_load, rankweave_plan_parse, &
      rankweave_plan_bind, rankweave_plan_recv_count, rankweave_plan_destroy, rankweave_barrier, rankweave_agree, &
      rankweave_broadcast, rankweave_all_reduce, rankweave_reduce, rankweave_reduce_scatter, rankweave_all_gather, &
      rankweave_all_gatherv, rankweave_all_to_allv, rankweave_run_plan, rankweave_discover, &
      rankweave_all_to_allv_discover, rankweave_route_rows, rankweave_route_back, rankweave_trail_destroy, &
      rankweave_group_create, rankweave_group_send, rankweave_group_recv, rankweave_group_recv_up_to, &
      rankweave_group_barrier, rankweave_group_broadcast, rankweave_group_all_reduce, rankweave_group_reduce, &
      rankweave_group_reduce_scatter, rankweave_group_all_gather, rankweave_group_all_gatherv, &
      rankweave_group_all_to_allv, rankweave_group_run_plan, rankweave_group_all_to_allv_discover, &
      rankweave_group_route_rows, rankweave_group_route_back, rankweave_group_bind, rankweave_group_custom, &
      rankweave_group_prepare, rankweave_group_enqueue, rankweave_group_start, rankweave_group_test, &
      rankweave_group_wait, rankweave_group_wait_timeout, rankweave_group_cancel, rankweave_group_destroy, &
      rankweave_group_all_to_allv_counted, rankweave_group_dispatch, rankweave_group_combine, rankweave_group_connect, &
      rankweave_connection_destroy, rankweave_group_send_memory, rankweave_group_recv_memory, rankweave_remote_size, &
      rankweave_remote_destroy, rankweave_group_put, rankweave_group_get, rankweave_group_signal, &
      rankweave_group_wait_signal, rankweave_local_shape, rankweave_gemm, rankweave_gemm_with, rankweave_syrk, &
      rankweave_herk, rankweave_symm, rankweave_hemm, rankweave_gemm_moduli, rankweave_redistribute, &
      rankweave_even_part, rankweave_array_create, rankweave_array_of_matrix, rankweave_array_describe, &
      rankweave_array_destroy, rankweave_redistribute_array, rankweave_group_redistribute_array, &
      rankweave_exchange_halo, rankweave_group_exchange_halo, rankweave_gemm_arrays, rankweave_file_begin, &
      rankweave_file_with_array, rankweave_file_with_zeros, rankweave_file_with_real, rankweave_file_with_integer, &
      rankweave_file_with_slice, rankweave_file_append, rankweave_file_stack, rankweave_file_stack_real, &
      rankweave_file_stack_integer, rankweave_file_chunks, rankweave_file_gzip, rankweave_file_text_attribute, &
      rankweave_file_real_attribute, rankweave_file_integer_attribute, rankweave_file_write, rankweave_file_add, &
      rankweave_file_discard, rankweave_dataset_dims, rankweave_read_array, rankweave_read_real, rankweave_read_integer, &
      rankweave_read_real_attribute, rankweave_read_integer_attribute, rankweave_dataset_shape, rankweave_read, &
      rankweave_run_job, rankweave_run_job_with
  public :: rankweave_error_message, rankweave_gemm_report, rankweave_version, rankweave_init, rankweave_write
  public :: rankweave_read_text_attribute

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
    character(kind=c_char) :: to_c(len_trim(text) + 1)
    to_c = transfer(trim(text)//c_null_char, to_c)
  end function

  ! The first letter. gfortran 12 passes the wrong byte for some characters by value, so it is an integer.
  integer(c_signed_char) function letter(text)
    character(*), intent(in) :: text
    letter = transfer(text//" ", letter)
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

  ! The section with these extents. `at` has the address of its first element, and then that of the next one along each
  ! dimension. C has the dimensions in the opposite order.
  subroutine fill(section, extents, at)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t), intent(in) :: extents(:)
    type(c_ptr), intent(in) :: at(0:)
    integer :: along, dimensions
    dimensions = size(extents)
    section%data = at(0)
    section%dimensions = dimensions
    do along = 1, dimensions
      section%shape(dimensions + 1 - along) = extents(along)
      section%strides(dimensions + 1 - along) = transfer(at(along), 0_c_intptr_t) - transfer(at(0), 0_c_intptr_t)
    end do
  end subroutine

  ! The same section, with its dimensions in the order of Fortran's indices.
  type(rankweave_section) function by_index(section)
    type(rankweave_section), intent(in) :: section
    by_index = section
    by_index%shape(:section%dimensions) = section%shape(section%dimensions:1:-1)
    by_index%strides(:section%dimensions) = section%strides(section%dimensions:1:-1)
  end function

  ! The type of a distributed array, or 0 if there is no such array.
  integer(c_int) function type_of(array)
    type(c_ptr), intent(in) :: array
    integer(c_int) :: type, dimensions
    type_of = 0
    if (rankweave_array_describe(array, type, dimensions) == RANKWEAVE_OK) type_of = type
  end function

  integer(c_int64_t) function elements(section)
    type(rankweave_section), intent(in) :: section
    elements = product(section%shape(:section%dimensions))
  end function

  ! The elements for each value of Fortran's last index.
  integer(c_int64_t) function row_width(section)
    type(rankweave_section), intent(in) :: section
    row_width = product(section%shape(2:section%dimensions))
  end function

  function rankweave_error_message() result(text)
    character(:), allocatable :: text
    text = from_c(c_error_message())
  end function

  function rankweave_gemm_report() result(text)
    character(:), allocatable :: text
    text = from_c(c_gemm_report())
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
      status = c_init_fortran(int(comm, c_int), context=context)
    end if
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
      names(:len_trim(datasets(i)) + 1, i) = to_c(datasets(i))
      starts(i) = c_loc(names(1, i))
    end do
    status = c_write(context, to_c(path), int(size(matrices), c_int), starts, matrices)
  end function

  integer(c_int) function rankweave_read_text_attribute(context, path, object, key, value) result(status)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path, object, key
    character(:), allocatable, intent(out) :: value
    type(c_ptr) :: start
    status = c_read_text_attribute(context, to_c(path), to_c(object), to_c(key), start)
    value = ""
    if (status == RANKWEAVE_OK) value = from_c(start)
  end function

  integer(c_int) function rankweave_write_trace(context, path) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    outcome = c_write_trace(context, to_c(path))
  end function

  integer(c_int) function rankweave_plan_load(path, plan) result(outcome)
    character(*), intent(in) :: path
    type(c_ptr), intent(out), target :: plan
    outcome = c_plan_load(to_c(path), plan)
  end function

  integer(c_int) function rankweave_plan_parse(json, plan) result(outcome)
    character(*), intent(in) :: json
    type(c_ptr), intent(out), target :: plan
    outcome = c_plan_parse(to_c(json), plan)
  end function

  integer(c_int) function rankweave_plan_bind(plan, name, value) result(outcome)
    type(c_ptr), intent(in) :: plan
    character(*), intent(in) :: name
    integer(c_int64_t), intent(in) :: value
    outcome = c_plan_bind(plan, to_c(name), value)
  end function

  integer(c_int) function rankweave_agree(context, status, message) result(outcome)
    type(c_ptr), intent(in) :: context
    integer(c_int), intent(in) :: status
    character(*), intent(in), optional :: message
    character(kind=c_char), allocatable :: c_message(:)
    if (present(message)) allocate (c_message, source=to_c(message))
    outcome = c_agree(context, status, c_message)
  end function

  integer(c_int) function rankweave_gemm(context, op_a, op_b, alpha, a, b, beta, c) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: op_a
    character(*), intent(in) :: op_b
    class(*), intent(in) :: alpha
    type(rankweave_matrix), intent(in) :: a
    type(rankweave_matrix), intent(in) :: b
    class(*), intent(in) :: beta
    type(rankweave_matrix), intent(in) :: c
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    outcome = c_gemm(context, letter(op_a), letter(op_b), factor(alpha, c%type, c_alpha), a, b, factor(beta, c%type, &
        c_beta), c)
  end function

  integer(c_int) function rankweave_gemm_with(context, op_a, op_b, alpha, a, b, beta, c, options, residual) &
      result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: op_a
    character(*), intent(in) :: op_b
    class(*), intent(in) :: alpha
    type(rankweave_matrix), intent(in) :: a
    type(rankweave_matrix), intent(in) :: b
    class(*), intent(in) :: beta
    type(rankweave_matrix), intent(in) :: c
    character(*), intent(in), optional :: options
    real(c_double), intent(out), target, optional :: residual
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    character(kind=c_char), allocatable :: c_options(:)
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_gemm_with(context, letter(op_a), letter(op_b), factor(alpha, c%type, c_alpha), a, b, factor(beta, &
        c%type, c_beta), c, c_options, residual)
  end function

  integer(c_int) function rankweave_syrk(context, triangle, op, alpha, a, beta, c, options) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: triangle
    character(*), intent(in) :: op
    class(*), intent(in) :: alpha
    type(rankweave_matrix), intent(in) :: a
    class(*), intent(in) :: beta
    type(rankweave_matrix), intent(in) :: c
    character(*), intent(in), optional :: options
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    character(kind=c_char), allocatable :: c_options(:)
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_syrk(context, letter(triangle), letter(op), factor(alpha, c%type, c_alpha), a, factor(beta, c%type, &
        c_beta), c, c_options)
  end function

  integer(c_int) function rankweave_herk(context, triangle, op, alpha, a, beta, c, options) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: triangle
    character(*), intent(in) :: op
    class(*), intent(in) :: alpha
    type(rankweave_matrix), intent(in) :: a
    class(*), intent(in) :: beta
    type(rankweave_matrix), intent(in) :: c
    character(*), intent(in), optional :: options
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    character(kind=c_char), allocatable :: c_options(:)
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_herk(context, letter(triangle), letter(op), factor(alpha, c%type, c_alpha), a, factor(beta, c%type, &
        c_beta), c, c_options)
  end function

  integer(c_int) function rankweave_symm(context, side, triangle, alpha, a, b, beta, c, options) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: side
    character(*), intent(in) :: triangle
    class(*), intent(in) :: alpha
    type(rankweave_matrix), intent(in) :: a
    type(rankweave_matrix), intent(in) :: b
    class(*), intent(in) :: beta
    type(rankweave_matrix), intent(in) :: c
    character(*), intent(in), optional :: options
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    character(kind=c_char), allocatable :: c_options(:)
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_symm(context, letter(side), letter(triangle), factor(alpha, c%type, c_alpha), a, b, factor(beta, c%type, &
        c_beta), c, c_options)
  end function

  integer(c_int) function rankweave_hemm(context, side, triangle, alpha, a, b, beta, c, options) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: side
    character(*), intent(in) :: triangle
    class(*), intent(in) :: alpha
    type(rankweave_matrix), intent(in) :: a
    type(rankweave_matrix), intent(in) :: b
    class(*), intent(in) :: beta
    type(rankweave_matrix), intent(in) :: c
    character(*), intent(in), optional :: options
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    character(kind=c_char), allocatable :: c_options(:)
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_hemm(context, letter(side), letter(triangle), factor(alpha, c%type, c_alpha), a, b, factor(beta, c%type, &
        c_beta), c, c_options)
  end function

  integer(c_int) function rankweave_redistribute(context, op, from, to) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: op
    type(rankweave_matrix), intent(in) :: from
    type(rankweave_matrix), intent(in) :: to
    outcome = c_redistribute(context, letter(op), from, to)
  end function

  integer(c_int) function rankweave_gemm_arrays(context, op_a, op_b, alpha, a, b, beta, c, options, residual) &
      result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: op_a
    character(*), intent(in) :: op_b
    class(*), intent(in) :: alpha
    type(c_ptr), intent(in) :: a
    type(c_ptr), intent(in) :: b
    class(*), intent(in) :: beta
    type(c_ptr), intent(in) :: c
    character(*), intent(in), optional :: options
    real(c_double), intent(out), target, optional :: residual
    complex(c_double_complex), target :: c_alpha
    complex(c_double_complex), target :: c_beta
    character(kind=c_char), allocatable :: c_options(:)
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_gemm_arrays(context, letter(op_a), letter(op_b), factor(alpha, type_of(c), c_alpha), a, b, factor(beta, &
        type_of(c), c_beta), c, c_options, residual)
  end function

  integer(c_int) function rankweave_file_begin(context, path, file) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    type(c_ptr), intent(out), target :: file
    outcome = c_file_begin(context, to_c(path), file)
  end function

  integer(c_int) function rankweave_file_with_array(file, dataset, array) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    type(c_ptr), intent(in) :: array
    outcome = c_file_with_array(file, to_c(dataset), array)
  end function

  integer(c_int) function rankweave_file_with_zeros(file, dataset, type, dimensions, shape) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    integer(c_int), intent(in) :: type
    integer(c_int), intent(in) :: dimensions
    integer(c_int64_t), intent(in) :: shape(*)
    outcome = c_file_with_zeros(file, to_c(dataset), type, dimensions, shape)
  end function

  integer(c_int) function rankweave_file_with_real(file, dataset, value) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    real(c_double), intent(in) :: value
    outcome = c_file_with_real(file, to_c(dataset), value)
  end function

  integer(c_int) function rankweave_file_with_integer(file, dataset, value) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    integer(c_int64_t), intent(in) :: value
    outcome = c_file_with_integer(file, to_c(dataset), value)
  end function

  integer(c_int) function rankweave_file_with_slice(file, dataset, slice, array) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    character(*), intent(in), optional :: slice
    type(c_ptr), intent(in) :: array
    character(kind=c_char), allocatable :: c_slice(:)
    if (present(slice)) allocate (c_slice, source=to_c(slice))
    outcome = c_file_with_slice(file, to_c(dataset), c_slice, array)
  end function

  integer(c_int) function rankweave_file_append(file, dataset, axis, array) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    integer(c_int), intent(in) :: axis
    type(c_ptr), intent(in) :: array
    outcome = c_file_append(file, to_c(dataset), axis, array)
  end function

  integer(c_int) function rankweave_file_stack(file, dataset, array) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    type(c_ptr), intent(in) :: array
    outcome = c_file_stack(file, to_c(dataset), array)
  end function

  integer(c_int) function rankweave_file_stack_real(file, dataset, value) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    real(c_double), intent(in) :: value
    outcome = c_file_stack_real(file, to_c(dataset), value)
  end function

  integer(c_int) function rankweave_file_stack_integer(file, dataset, value) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: dataset
    integer(c_int64_t), intent(in) :: value
    outcome = c_file_stack_integer(file, to_c(dataset), value)
  end function

  integer(c_int) function rankweave_file_text_attribute(file, object, key, value) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: object
    character(*), intent(in) :: key
    character(*), intent(in) :: value
    outcome = c_file_text_attribute(file, to_c(object), to_c(key), to_c(value))
  end function

  integer(c_int) function rankweave_file_real_attribute(file, object, key, count, values) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: object
    character(*), intent(in) :: key
    integer(c_int64_t), intent(in) :: count
    real(c_double), intent(in) :: values(*)
    outcome = c_file_real_attribute(file, to_c(object), to_c(key), count, values)
  end function

  integer(c_int) function rankweave_file_integer_attribute(file, object, key, count, values) result(outcome)
    type(c_ptr), intent(in) :: file
    character(*), intent(in) :: object
    character(*), intent(in) :: key
    integer(c_int64_t), intent(in) :: count
    integer(c_int64_t), intent(in) :: values(*)
    outcome = c_file_integer_attribute(file, to_c(object), to_c(key), count, values)
  end function

  integer(c_int) function rankweave_dataset_dims(context, path, dataset, dimensions, sizes) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: dataset
    integer(c_int), intent(out), target :: dimensions
    integer(c_int64_t), intent(out), target, optional :: sizes(*)
    outcome = c_dataset_dims(context, to_c(path), to_c(dataset), dimensions, sizes)
  end function

  integer(c_int) function rankweave_read_array(context, path, dataset, slice, array) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: dataset
    character(*), intent(in), optional :: slice
    type(c_ptr), intent(in) :: array
    character(kind=c_char), allocatable :: c_slice(:)
    if (present(slice)) allocate (c_slice, source=to_c(slice))
    outcome = c_read_array(context, to_c(path), to_c(dataset), c_slice, array)
  end function

  integer(c_int) function rankweave_read_real(context, path, dataset, slice, value) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: dataset
    character(*), intent(in), optional :: slice
    real(c_double), intent(out), target :: value
    character(kind=c_char), allocatable :: c_slice(:)
    if (present(slice)) allocate (c_slice, source=to_c(slice))
    outcome = c_read_real(context, to_c(path), to_c(dataset), c_slice, value)
  end function

  integer(c_int) function rankweave_read_integer(context, path, dataset, slice, value) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: dataset
    character(*), intent(in), optional :: slice
    integer(c_int64_t), intent(out), target :: value
    character(kind=c_char), allocatable :: c_slice(:)
    if (present(slice)) allocate (c_slice, source=to_c(slice))
    outcome = c_read_integer(context, to_c(path), to_c(dataset), c_slice, value)
  end function

  integer(c_int) function rankweave_read_real_attribute(context, path, object, key, capacity, values, count) &
      result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: object
    character(*), intent(in) :: key
    integer(c_int64_t), intent(in) :: capacity
    real(c_double), intent(out), target :: values(*)
    integer(c_int64_t), intent(out), target :: count
    outcome = c_read_real_attribute(context, to_c(path), to_c(object), to_c(key), capacity, values, count)
  end function

  integer(c_int) function rankweave_read_integer_attribute(context, path, object, key, capacity, values, count) &
      result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: object
    character(*), intent(in) :: key
    integer(c_int64_t), intent(in) :: capacity
    integer(c_int64_t), intent(out), target :: values(*)
    integer(c_int64_t), intent(out), target :: count
    outcome = c_read_integer_attribute(context, to_c(path), to_c(object), to_c(key), capacity, values, count)
  end function

  integer(c_int) function rankweave_dataset_shape(context, path, dataset, rows, cols) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: dataset
    integer(c_int64_t), intent(out), target :: rows
    integer(c_int64_t), intent(out), target :: cols
    outcome = c_dataset_shape(context, to_c(path), to_c(dataset), rows, cols)
  end function

  integer(c_int) function rankweave_read(context, path, dataset, matrix) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: path
    character(*), intent(in) :: dataset
    type(rankweave_matrix), intent(in) :: matrix
    outcome = c_read(context, to_c(path), to_c(dataset), matrix)
  end function

  integer(c_int) function rankweave_run_job(context, job, output) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: job
    character(*), intent(in), optional :: output
    character(kind=c_char), allocatable :: c_output(:)
    if (present(output)) allocate (c_output, source=to_c(output))
    outcome = c_run_job(context, to_c(job), c_output)
  end function

  integer(c_int) function rankweave_run_job_with(context, job, output, options, resume, force) result(outcome)
    type(c_ptr), intent(in) :: context
    character(*), intent(in) :: job
    character(*), intent(in), optional :: output
    character(*), intent(in), optional :: options
    integer(c_int), intent(in) :: resume
    integer(c_int), intent(in) :: force
    character(kind=c_char), allocatable :: c_output(:)
    character(kind=c_char), allocatable :: c_options(:)
    if (present(output)) allocate (c_output, source=to_c(output))
    if (present(options)) allocate (c_options, source=to_c(options))
    outcome = c_run_job_with(context, to_c(job), c_output, c_options, resume, force)
  end function

  subroutine describe_f32(array, section) bind(c, name="")
    real(c_float), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_f32(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    real(c_float), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_f32(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    real(c_float), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_f32(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    real(c_float), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_f32(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    real(c_float), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    real(c_float), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_f32(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    real(c_float), target, intent(in) :: send(..)
    real(c_float), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_f32(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    real(c_float), target, intent(in) :: send(..)
    real(c_float), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_f32(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    real(c_float), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    real(c_float), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_f32(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    real(c_float), target, intent(in) :: send(..)
    real(c_float), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_f32(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    real(c_float), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_f32(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_f32(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    real(c_float), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_f32(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_f32(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    real(c_float), target, intent(in) :: send(..)
    real(c_float), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_f32(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_f32(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_f32(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    real(c_float), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_f32(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_f32(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_f32(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_f32(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    real(c_float), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    real(c_float), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_f32(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    real(c_float), pointer, intent(in) :: send(..)
    real(c_float), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_f32(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    real(c_float), pointer, intent(in) :: send(..)
    real(c_float), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_f32(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    real(c_float), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    real(c_float), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_f32(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    real(c_float), pointer, intent(in) :: send(..)
    real(c_float), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_f32(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    real(c_float), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_f32(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_f32(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    real(c_float), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_f32(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_f32(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    real(c_float), pointer, intent(in) :: send(..)
    real(c_float), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f32(send, of_send)
    call describe_f32(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_f32(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_f32(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    real(c_float), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f32(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_F32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_f32(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    real(c_float), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_f32(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_F32, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_f64(array, section) bind(c, name="")
    real(c_double), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_f64(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    real(c_double), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_f64(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    real(c_double), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_f64(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    real(c_double), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_f64(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    real(c_double), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    real(c_double), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_f64(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    real(c_double), target, intent(in) :: send(..)
    real(c_double), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_f64(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    real(c_double), target, intent(in) :: send(..)
    real(c_double), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_f64(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    real(c_double), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    real(c_double), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_f64(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    real(c_double), target, intent(in) :: send(..)
    real(c_double), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_f64(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    real(c_double), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_f64(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_f64(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    real(c_double), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_f64(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_f64(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    real(c_double), target, intent(in) :: send(..)
    real(c_double), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_f64(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_f64(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_f64(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    real(c_double), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_f64(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_f64(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_f64(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_f64(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    real(c_double), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    real(c_double), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_f64(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    real(c_double), pointer, intent(in) :: send(..)
    real(c_double), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_f64(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    real(c_double), pointer, intent(in) :: send(..)
    real(c_double), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_f64(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    real(c_double), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    real(c_double), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_f64(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    real(c_double), pointer, intent(in) :: send(..)
    real(c_double), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_f64(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    real(c_double), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_f64(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_f64(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    real(c_double), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_f64(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_f64(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    real(c_double), pointer, intent(in) :: send(..)
    real(c_double), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_f64(send, of_send)
    call describe_f64(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_f64(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_f64(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    real(c_double), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_f64(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_F64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_f64(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    real(c_double), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_f64(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_F64, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_c64(array, section) bind(c, name="")
    complex(c_float_complex), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_c64(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    complex(c_float_complex), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_c64(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    complex(c_float_complex), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_c64(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    complex(c_float_complex), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_c64(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    complex(c_float_complex), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    complex(c_float_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_c64(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    complex(c_float_complex), target, intent(in) :: send(..)
    complex(c_float_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_c64(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    complex(c_float_complex), target, intent(in) :: send(..)
    complex(c_float_complex), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_c64(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    complex(c_float_complex), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    complex(c_float_complex), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_c64(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    complex(c_float_complex), target, intent(in) :: send(..)
    complex(c_float_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_c64(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    complex(c_float_complex), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_c64(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_c64(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    complex(c_float_complex), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_c64(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_c64(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    complex(c_float_complex), target, intent(in) :: send(..)
    complex(c_float_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_c64(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_c64(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_c64(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    complex(c_float_complex), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_c64(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_c64(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_c64(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_c64(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    complex(c_float_complex), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    complex(c_float_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_c64(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    complex(c_float_complex), pointer, intent(in) :: send(..)
    complex(c_float_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_c64(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    complex(c_float_complex), pointer, intent(in) :: send(..)
    complex(c_float_complex), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_c64(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    complex(c_float_complex), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    complex(c_float_complex), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_c64(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    complex(c_float_complex), pointer, intent(in) :: send(..)
    complex(c_float_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_c64(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    complex(c_float_complex), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_c64(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_c64(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    complex(c_float_complex), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_c64(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_c64(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    complex(c_float_complex), pointer, intent(in) :: send(..)
    complex(c_float_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c64(send, of_send)
    call describe_c64(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_c64(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_c64(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    complex(c_float_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c64(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_C64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_c64(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    complex(c_float_complex), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_c64(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_C64, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_c128(array, section) bind(c, name="")
    complex(c_double_complex), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_c128(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    complex(c_double_complex), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_c128(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    complex(c_double_complex), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_c128(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    complex(c_double_complex), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_c128(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    complex(c_double_complex), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    complex(c_double_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_c128(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    complex(c_double_complex), target, intent(in) :: send(..)
    complex(c_double_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_c128(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    complex(c_double_complex), target, intent(in) :: send(..)
    complex(c_double_complex), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_c128(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    complex(c_double_complex), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    complex(c_double_complex), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_c128(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    complex(c_double_complex), target, intent(in) :: send(..)
    complex(c_double_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_c128(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    complex(c_double_complex), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_c128(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_c128(context, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: context
    complex(c_double_complex), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_c128(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_c128(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    complex(c_double_complex), target, intent(in) :: send(..)
    complex(c_double_complex), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_c128(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_c128(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_c128(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    complex(c_double_complex), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_c128(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_c128(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_c128(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_c128(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    complex(c_double_complex), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    complex(c_double_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_c128(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    complex(c_double_complex), pointer, intent(in) :: send(..)
    complex(c_double_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_c128(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    complex(c_double_complex), pointer, intent(in) :: send(..)
    complex(c_double_complex), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_c128(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    complex(c_double_complex), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    complex(c_double_complex), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_c128(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    complex(c_double_complex), pointer, intent(in) :: send(..)
    complex(c_double_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_c128(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    complex(c_double_complex), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_c128(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_c128(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    complex(c_double_complex), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_c128(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_c128(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    complex(c_double_complex), pointer, intent(in) :: send(..)
    complex(c_double_complex), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_c128(send, of_send)
    call describe_c128(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_c128(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_c128(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    complex(c_double_complex), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_c128(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_C128 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_c128(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    complex(c_double_complex), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_c128(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_C128, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_i8(array, section) bind(c, name="")
    integer(c_int8_t), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_i8(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int8_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_i8(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int8_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_i8(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int8_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_i8(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int8_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_i8(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int8_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_i8(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int8_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_i8(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int8_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_i8(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int8_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_i8(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i8(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_i8(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i8(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_i8(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    integer(c_int8_t), target, intent(in) :: send(..)
    integer(c_int8_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), row_width(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_send_i8(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_i8(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_i8(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int8_t), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_i8(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_i8(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_i8(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_i8(group, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int8_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_i8(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int8_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_i8(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int8_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_i8(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int8_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_i8(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int8_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_i8(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i8(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_i8(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i8(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_i8(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    integer(c_int8_t), pointer, intent(in) :: send(..)
    integer(c_int8_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i8(send, of_send)
    call describe_i8(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_i8(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_i8(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int8_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i8(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_I8 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_i8(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int8_t), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_i8(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_I8, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_i16(array, section) bind(c, name="")
    integer(c_int16_t), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_i16(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int16_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_i16(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int16_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_i16(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int16_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_i16(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int16_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_i16(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int16_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_i16(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int16_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_i16(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int16_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_i16(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int16_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_i16(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i16(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_i16(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i16(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_i16(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    integer(c_int16_t), target, intent(in) :: send(..)
    integer(c_int16_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_i16(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_i16(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_i16(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int16_t), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_i16(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_i16(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_i16(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_i16(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int16_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_i16(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int16_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_i16(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int16_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_i16(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int16_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_i16(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int16_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_i16(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i16(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_i16(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i16(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_i16(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    integer(c_int16_t), pointer, intent(in) :: send(..)
    integer(c_int16_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i16(send, of_send)
    call describe_i16(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_i16(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_i16(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int16_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i16(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_I16 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_i16(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int16_t), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_i16(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_I16, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_i32(array, section) bind(c, name="")
    integer(c_int32_t), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_i32(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int32_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_i32(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int32_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_i32(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int32_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_i32(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int32_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_i32(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int32_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_i32(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int32_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_i32(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int32_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_i32(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int32_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_i32(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i32(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_i32(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i32(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_i32(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    integer(c_int32_t), target, intent(in) :: send(..)
    integer(c_int32_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_i32(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_i32(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_i32(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int32_t), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_i32(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_i32(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_i32(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_i32(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int32_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_i32(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int32_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_i32(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int32_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_i32(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int32_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_i32(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int32_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_i32(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i32(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_i32(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i32(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_i32(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    integer(c_int32_t), pointer, intent(in) :: send(..)
    integer(c_int32_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i32(send, of_send)
    call describe_i32(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_i32(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_i32(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int32_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i32(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_I32 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_i32(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int32_t), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_i32(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_I32, by_index(of_piece), grid, ghosts, array)
  end function

  subroutine describe_i64(array, section) bind(c, name="")
    integer(c_int64_t), pointer, intent(in) :: array(..)
    type(rankweave_section), intent(inout) :: section
    integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)
    type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)
    integer :: along
    at(:rank(array)) = c_null_ptr
    ! A pointer that is not associated becomes one element at null, which is refused.
    if (.not. associated(array)) then
      call fill(section, extents(1:0), at)
      return
    end if
    extents(0) = 1
    extents(1:rank(array)) = shape(array, c_int64_t)
    do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))
      i(1:rank(array)) = lbound(array, kind=c_int64_t)
      if (extents(along) > 1) i(along) = i(along) + 1
      select rank (array)
      rank (0); at(along) = c_loc(array)
      rank (1); at(along) = c_loc(array(i(1)))
      rank (2); at(along) = c_loc(array(i(1), i(2)))
      rank (3); at(along) = c_loc(array(i(1), i(2), i(3)))
      rank (4); at(along) = c_loc(array(i(1), i(2), i(3), i(4)))
      rank (5); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5)))
      rank (6); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6)))
      rank (7); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7)))
      rank (8); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8)))
      rank (9); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9)))
      rank (10); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10)))
      rank (11); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11)))
      rank (12); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12)))
      rank (13); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13)))
      rank (14); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14)))
      rank (15); at(along) = c_loc(array(i(1), i(2), i(3), i(4), i(5), i(6), i(7), i(8), i(9), i(10), i(11), i(12), &
          i(13), i(14), i(15)))
      end select
    end do
    call fill(section, extents(1:rank(array)), at)
  end subroutine

  integer(c_int) function broadcast_i64(context, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int64_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_broadcast(context, root, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), elements(of_data))
  end function

  integer(c_int) function all_reduce_i64(context, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int64_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_all_reduce(context, reduction, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_i64(context, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int64_t), target, intent(inout) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_reduce(context, root, reduction, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function reduce_scatter_i64(context, reduction, send, counts, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int), value :: reduction
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int64_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_reduce_scatter(context, reduction, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), counts, &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gather_i64(context, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_all_gather(context, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function all_gatherv_i64(context, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_all_gatherv(context, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function all_to_allv_i64(context, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int64_t), target, intent(inout) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_all_to_allv(context, plan, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function run_plan_i64(context, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: plan
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_run_plan(context, plan, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function all_to_allv_discover_i64(context, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i64(send, of_send)
    outcome = rankweave_all_to_allv_discover(context, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function route_rows_i64(context, send, destinations, arrived, recv_rows, trail) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: context
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i64(send, of_send)
    outcome = rankweave_route_rows(context, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function route_back_i64(context, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    type(c_ptr), value :: trail
    integer(c_int64_t), target, intent(in) :: send(..)
    integer(c_int64_t), target, intent(inout) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_route_back(context, trail, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_send_i64(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_send(group, peer, tag, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_i64(group, peer, tag, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_recv(group, peer, tag, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_recv_up_to_i64(group, peer, tag, data, received) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: peer
    integer(c_int), value :: tag
    integer(c_int64_t), pointer, intent(in) :: data(..)
    integer(c_int64_t), intent(out), target :: received
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_recv_up_to(group, peer, tag, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data), received)
  end function

  integer(c_int) function group_broadcast_i64(group, root, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_broadcast(group, root, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_all_reduce_i64(group, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_all_reduce(group, reduction, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_i64(group, root, reduction, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int), value :: root
    integer(c_int), value :: reduction
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_reduce(group, root, reduction, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_reduce_scatter_i64(group, reduction, send, counts, recv) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int), value :: reduction
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: counts(*)
    integer(c_int64_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_group_reduce_scatter(group, reduction, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        counts, c_loc(of_recv))
  end function

  integer(c_int) function group_all_gather_i64(group, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_group_all_gather(group, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv))
  end function

  integer(c_int) function group_all_gatherv_i64(group, send, recv, recv_counts, recv_offsets) result(outcome) bind(c, &
      name="")
    type(c_ptr), value :: group
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_group_all_gatherv(group, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), elements(of_send), &
        c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_all_to_allv_i64(group, plan, send, send_counts, send_offsets, recv, recv_counts, &
      recv_offsets) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    integer(c_int64_t), pointer, intent(in) :: recv(..)
    integer(c_int64_t), intent(in) :: recv_counts(*)
    integer(c_int64_t), intent(in), optional :: recv_offsets(*)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_group_all_to_allv(group, plan, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), send_counts, &
        send_offsets, c_loc(of_recv), recv_counts, recv_offsets)
  end function

  integer(c_int) function group_run_plan_i64(group, plan, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: plan
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_group_run_plan(group, plan, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        elements(of_send), c_loc(of_recv), elements(of_recv))
  end function

  integer(c_int) function group_all_to_allv_discover_i64(group, send, send_counts, send_offsets, arrived, recv_counts) &
      result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), intent(in) :: send_counts(*)
    integer(c_int64_t), intent(in), optional :: send_offsets(*)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_counts(*)
    type(rankweave_section), target :: of_send
    call describe_i64(send, of_send)
    outcome = rankweave_group_all_to_allv_discover(group, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        send_counts, send_offsets, arrived, recv_counts)
  end function

  integer(c_int) function group_route_rows_i64(group, send, destinations, arrived, recv_rows, trail) result(outcome) &
      bind(c, name="")
    type(c_ptr), value :: group
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int), intent(in) :: destinations(:)
    type(c_ptr), intent(out), target :: arrived
    integer(c_int64_t), intent(out), target :: recv_rows(*)
    type(c_ptr), intent(out), target, optional :: trail
    type(rankweave_section), target :: of_send
    call describe_i64(send, of_send)
    outcome = rankweave_group_route_rows(group, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), size(destinations, &
        kind=c_int64_t), row_width(of_send), destinations, arrived, recv_rows, trail)
  end function

  integer(c_int) function group_route_back_i64(group, trail, send, recv) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: trail
    integer(c_int64_t), pointer, intent(in) :: send(..)
    integer(c_int64_t), pointer, intent(in) :: recv(..)
    type(rankweave_section), target :: of_send, of_recv
    call describe_i64(send, of_send)
    call describe_i64(recv, of_recv)
    outcome = rankweave_group_route_back(group, trail, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_send), &
        row_width(of_send), c_loc(of_recv))
  end function

  integer(c_int) function group_put_i64(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_put(group, remote, offset, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function group_get_i64(group, remote, offset, data) result(outcome) bind(c, name="")
    type(c_ptr), value :: group
    type(c_ptr), value :: remote
    integer(c_int64_t), value :: offset
    integer(c_int64_t), pointer, intent(in) :: data(..)
    type(rankweave_section), target :: of_data
    call describe_i64(data, of_data)
    outcome = rankweave_group_get(group, remote, offset, RANKWEAVE_I64 + RANKWEAVE_STRIDED, c_loc(of_data), &
        elements(of_data))
  end function

  integer(c_int) function array_create_i64(context, piece, grid, ghosts, array) result(outcome) bind(c, name="")
    type(c_ptr), value :: context
    integer(c_int64_t), pointer, intent(in) :: piece(..)
    integer(c_int), intent(in) :: grid(*)
    integer(c_int64_t), intent(in), optional :: ghosts(*)
    type(c_ptr), intent(out), target :: array
    type(rankweave_section), target :: of_piece
    call describe_i64(piece, of_piece)
    outcome = rankweave_array_create(context, RANKWEAVE_I64, by_index(of_piece), grid, ghosts, array)
  end function

end module
