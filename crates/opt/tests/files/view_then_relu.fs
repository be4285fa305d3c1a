# run: -p functionalize
# run: -p functionalize,backward
# A write through a view masks the gradient of that part alone.
t0: f32[2, 4] grad = argument
t1: f32[2, 4] grad = aten.mul.Tensor t0, 2
t2: f32[4] offset 4 grad = view aten.select.int t1, 0, 1
t3: f32[4] grad = aten.relu.default t2
write t2, t3 !reads(t2)
return t1
