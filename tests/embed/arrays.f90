! Distributed arrays from Fortran, on three ranks: a halo exchange, a prepared transpose, a product and a file.
program arrays
  use, intrinsic :: iso_c_binding
  use mpi
  use rankweave
  implicit none
  integer(c_int64_t), parameter :: whole(3) = [4, 5, 7]
  real(c_double), allocatable, target :: field(:, :, :), turned(:, :, :), gram(:, :)
  real(c_double) :: time, origin(3), plane(4, 7)
  type(c_ptr) :: context, by_z, by_y, of_plane, of_gram, shifted, group, file
  integer(c_int64_t) :: z0, nz, y0, ny, x0, nx, sizes(RANKWEAVE_MAX_DIMENSIONS), starts(3), i, j, k, steps, count
  integer(c_int) :: rank, dimensions, type
  integer :: error, step
  character(:), allocatable :: unit

  call MPI_Init(error)
  call try(rankweave_init(MPI_COMM_WORLD, context, "backend=cpu"))
  call try(rankweave_rank(context, rank))
  call try(rankweave_even_part(whole(3), 3, rank, z0, nz))
  call try(rankweave_even_part(whole(2), 3, rank, y0, ny))
  call try(rankweave_even_part(whole(1), 3, rank, x0, nx))

  allocate (field(0:5, 5, 0:nz + 1), source=-1d0)
  do concurrent(i=1:4, j=1:5, k=1:nz)
    field(i, j, k) = at(i, j, z0 + k)
  end do
  call try(rankweave_array_create(context, field, [1, 1, 3], [1_c_int64_t, 0_c_int64_t, 1_c_int64_t], by_z))
  call try(rankweave_array_describe(by_z, type, dimensions, sizes, starts))
  call check(type == RANKWEAVE_F64 .and. dimensions == 3 .and. all(sizes(:3) == whole) .and. starts(3) == z0)

  call try(rankweave_exchange_halo(context, by_z, [1, 0, 1]))
  call check(all([(((nint(field(i, j, k)) == nint(at(modulo(i - 1, whole(1)) + 1, j, modulo(z0 + k - 1, whole(3)) + 1)), &
                     i=0, 5), j=1, 5), k=0, nz + 1)]))

  allocate (turned(7, 4, ny))
  call try(rankweave_array_create(context, turned, [1, 1, 3], array=by_y))
  call try(rankweave_group_create(context, group))
  call try(rankweave_group_redistribute_array(group, by_z, [2, 0, 1], by_y))
  call try(rankweave_group_prepare(group))
  call try(rankweave_group_start(group))
  call try(rankweave_group_wait(group))
  call try(rankweave_group_destroy(group))
  call check(all([(((nint(turned(k, i, j)) == nint(at(i, y0 + j, k)), k=1, 7), i=1, 4), j=1, ny)]))

  allocate (gram(nx, 4))
  plane = reshape([((at(i, 2_c_int64_t, k), i=1, 4), k=1, 7)], [4, 7])
  call try(rankweave_array_create(context, field(1:4, 2, 1:nz), [1, 3], array=of_plane))
  call try(rankweave_array_create(context, gram, [3, 1], array=of_gram))
  call try(rankweave_gemm_arrays(context, "N", "T", 2, of_plane, of_plane, 0, of_gram))
  call check(all(nint(gram) == nint(2*matmul(plane(x0 + 1:x0 + nx, :), transpose(plane)))))

  call try(rankweave_array_create(context, field(2:5, 2, 1:nz), [1, 3], array=shifted))
  call check(rankweave_gemm_arrays(context, "N", "N", 1, of_gram, of_plane, 0, shifted) == RANKWEAVE_INVALID)
  call check(index(rankweave_error_message(), "overlaps") > 0)
  call try(rankweave_array_destroy(shifted))

  do step = 1, 2
    call try(rankweave_file_begin(context, "out.h5", file))
    call try(rankweave_file_stack(file, "/u", by_z))
    call try(rankweave_file_gzip(file, 4))
    call try(rankweave_file_stack_real(file, "/time", step/2d0))
    call try(rankweave_file_text_attribute(file, "/u", "unit", "K"))
    call try(rankweave_file_real_attribute(file, "/", "origin", 2_c_int64_t, [1d0*step, 3d0]))
    if (step == 2) call try(rankweave_file_with_integer(file, "/steps", 2_c_int64_t))
    call try(rankweave_file_add(file))
  end do

  ! A call that is refused on one rank makes the end fail on all.
  call try(rankweave_file_begin(context, "out.h5", file))
  call check((rankweave_file_append(file, "/more", -rank, by_z) == RANKWEAVE_OK) .eqv. rank == 0)
  call check(rankweave_file_add(file) == RANKWEAVE_INVALID)
  call check(index(rankweave_error_message(), "`axis` is -1") > 0)

  field = 0
  call try(rankweave_dataset_dims(context, "out.h5", "/u", dimensions, sizes))
  call try(rankweave_read_array(context, "out.h5", "/u", "-1", by_z))
  call try(rankweave_read_real(context, "out.h5", "/time", "-1", time))
  call try(rankweave_read_integer(context, "out.h5", "/steps", value=steps))
  call try(rankweave_read_text_attribute(context, "out.h5", "/u", "unit", unit))
  call try(rankweave_read_real_attribute(context, "out.h5", "/", "origin", 3_c_int64_t, origin, count))
  call check(dimensions == 4 .and. all(sizes(:4) == [2_c_int64_t, whole]) .and. nint(time) == 1 .and. steps == 2)
  call check(unit == "K" .and. count == 2 .and. all(nint(origin(:2)) == [2, 3]))
  call check(all([(((nint(field(i, j, k)) == nint(at(i, j, z0 + k)), i=1, 4), j=1, 5), k=1, nz)]))

  call check(rankweave_destroy(context) == RANKWEAVE_INVALID)
  call try(rankweave_array_destroy(by_z))
  call try(rankweave_array_destroy(by_y))
  call try(rankweave_array_destroy(of_plane))
  call try(rankweave_array_destroy(of_gram))
  call try(rankweave_destroy(context))
  call MPI_Finalize(error)
  print "(a)", "passed"

contains

  pure real(c_double) function at(x, y, z)
    integer(c_int64_t), intent(in) :: x, y, z
    at = real(x + 10*y + 100*z, c_double)
  end function

  subroutine try(status)
    integer(c_int), intent(in) :: status
    if (status /= RANKWEAVE_OK) error stop rankweave_error_message()
  end subroutine

  subroutine check(holds)
    logical, intent(in) :: holds
    if (.not. holds) error stop "a result is wrong"
  end subroutine

end program
