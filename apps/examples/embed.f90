! Rankweave inside a Fortran program that owns MPI and its arrays.
!
!     mpifort $(pkg-config --variable=fortran_module rankweave) embed.f90 $(pkg-config --libs rankweave) -o embed
!     mpirun -n 3 ./embed result.h5
program embed
  use, intrinsic :: iso_c_binding
  use mpi
  use rankweave
  implicit none

  integer, parameter :: m = 90, n = 70, k = 50, block = 8
  type(c_ptr) :: context
  character(4096) :: path
  integer :: rank, ranks, error

  call mpi_init(error)
  call mpi_comm_rank(mpi_comm_world, rank, error)
  call mpi_comm_size(mpi_comm_world, ranks, error)
  call get_command_argument(1, path)
  call try(rankweave_init(mpi_comm_world, context, "timeout=1m"))
  call exchange()
  call multiply()
  call try(rankweave_destroy(context))
  if (rank == 0) print "(3a, i0, a)", "Rankweave ", rankweave_version(), " on ", ranks, " ranks: all results are right"
  call mpi_finalize(error)

contains

  subroutine try(status)
    integer(c_int), intent(in) :: status
    call require(status == RANKWEAVE_OK, rankweave_error_message())
  end subroutine

  subroutine require(holds, why)
    logical, intent(in) :: holds
    character(*), intent(in) :: why
    if (.not. holds) then
      print *, "rank", rank, why
      call mpi_abort(mpi_comm_world, 1, error)
    end if
  end subroutine

  ! One number for each rank, and then a broadcast in a group.
  subroutine exchange()
    integer(c_int32_t), target :: send(ranks), recv(ranks)
    integer(c_int64_t) :: counts(ranks)
    type(c_ptr) :: group
    integer :: peer
    send = [(100*rank + peer, peer=0, ranks - 1)]
    counts = 1
    call try(rankweave_all_to_allv(context, c_null_ptr, RANKWEAVE_I32, send=c_loc(send), send_counts=counts, &
                                   recv=c_loc(recv), recv_counts=counts))
    call require(all(recv == [(100*peer + rank, peer=0, ranks - 1)]), "the exchange is wrong")
    call try(rankweave_group_create(context, group))
    call try(rankweave_group_broadcast(group, 0, RANKWEAVE_I32, c_loc(recv), int(ranks, c_int64_t)))
    call try(rankweave_group_wait(group))
    call try(rankweave_group_destroy(group))
    call require(all(recv == [(100*peer, peer=0, ranks - 1)]), "the broadcast is wrong")
  end subroutine

  ! This rank's columns of a matrix whose blocks of columns are dealt to the ranks in turn.
  function own(whole)
    complex(c_double_complex), intent(in) :: whole(:, :)
    complex(c_double_complex), allocatable :: own(:, :)
    integer :: j
    own = whole(:, pack([(j, j=1, size(whole, 2))], [(mod((j - 1)/block, ranks) == rank, j=1, size(whole, 2))]))
  end function

  type(rankweave_matrix) function described(data, rows, cols)
    type(c_ptr), intent(in) :: data
    integer, intent(in) :: rows, cols
    described = rankweave_matrix(data=data, rows=rows, cols=cols, block_rows=block, block_cols=block, ld=rows, &
                                 type=RANKWEAVE_C128, grid_rows=1, grid_cols=ranks)
  end function

  ! C = alpha A^H B, which is then written to a file and read back.
  subroutine multiply()
    complex(c_double_complex), parameter :: alpha = (2, -1)
    complex(c_double_complex), allocatable :: whole_a(:, :), whole_b(:, :), expected(:, :)
    complex(c_double_complex), allocatable, target :: a(:, :), b(:, :), c(:, :)
    type(rankweave_matrix) :: of_a, of_b, of_c
    integer :: i
    allocate (whole_a, source=reshape([(cmplx(mod(7*i, 11) - 5, mod(i, 3), c_double), i=1, k*m)], [k, m]))
    allocate (whole_b, source=reshape([(cmplx(mod(5*i, 13) - 6, mod(i, 4), c_double), i=1, k*n)], [k, n]))
    allocate (expected, source=own(alpha*matmul(conjg(transpose(whole_a)), whole_b)))
    allocate (a, source=own(whole_a))
    allocate (b, source=own(whole_b))
    allocate (c, mold=expected)
    of_a = described(c_loc(a), k, m)
    of_b = described(c_loc(b), k, n)
    of_c = described(c_loc(c), m, n)
    call try(rankweave_gemm(context, "Conjugate", "N", alpha, of_a, of_b, 0, of_c))
    call require(all(abs(c - expected) < 1d-9), "the product is wrong")
    call try(rankweave_write(context, path, ["/A     ", "/out/C "], [of_a, of_c]))
    c = 0
    call try(rankweave_read(context, path, "/out/C", of_c))
    call require(all(abs(c - expected) < 1d-9), "the file is wrong")
  end subroutine

end program
