! A pump's head, from a fixed-width deck to a six-digit printout.
program pump
  implicit none
  double precision :: flow, speed, shutoff, droop, power
  open (10, file='PUMP.DAT', status='old')
  read (10, '(2F10.0)') flow, speed
  read (10, '(3E10.4)') shutoff, droop, power
  if (speed <= 0) stop 3
  open (11, file='PUMP.OUT', status='new')
  write (11, '(A, 1PD13.5)') ' HEAD =', speed**2 * (shutoff + droop * (flow / speed)**power)
end program
