"""Ops and attributes of PyTorch that fusecache lacks, so that they are not reported as misspelt."""

_NAMES = """
    airy_ai allclose argwhere as_strided as_strided_scatter autocast backward bernoulli bessel_j0 bessel_j1 bessel_y0
    bessel_y1 cdouble cfloat chain_matmul chalf chebyshev_polynomial_t chebyshev_polynomial_u chebyshev_polynomial_v
    chebyshev_polynomial_w cholesky cholesky_ex cholesky_inverse cholesky_solve coalesce combinations complex cond
    const_data_ptr conv_tbc cpu ctc_loss cuda data_ptr dense_dim det dim_order eig eigh eigvals eigvalsh equal
    exponential fft fft2 fftn fftshift fractional_max_pool2d fractional_max_pool3d gammainc gammaincc gcd geqrf
    get_device gradient gumbel_softmax hash_tensor hermite_polynomial_h hermite_polynomial_he hfft hfft2 hfftn
    histogramdd householder_product hspmm i0 i0e i1 i1e ifft ifft2 ifftn ifftshift igamma igammac ihfft ihfft2 ihfftn
    imag index indices int_repr inv inv_ex inverse ipu irfft irfft2 irfftn is_complex is_contiguous is_nonzero istft
    item laguerre_polynomial_l lcm ldl_factor ldl_factor_ex ldl_solve legendre_polynomial_p lobpcg logdet lstsq lu
    lu_factor lu_factor_ex lu_solve lu_unpack masked_select matrix_exp matrix_power matrix_rank mode modified_bessel_i0
    modified_bessel_i1 modified_bessel_k0 modified_bessel_k1 module_load mtia multi_dot multi_head_attention_forward
    multinomial native_channel_shuffle nonzero normal numpy orgqr ormqr pca_lowrank pin_memory pinv pinverse poisson
    polar polygamma qr qscheme rand_like randint_like randn_like random record_stream retain_grad rfft rfft2 rfftn
    scaled_modified_bessel_k0 scaled_modified_bessel_k1 shifted_chebyshev_polynomial_t
    shifted_chebyshev_polynomial_u shifted_chebyshev_polynomial_v shifted_chebyshev_polynomial_w slogdet smm solve
    solve_ex solve_triangular spherical_bessel_j0 sspaddmm stft stride svd svd_lowrank svdvals tensorinv tensorsolve
    to_dense tolist triangular_solve triplet_margin_with_distance_loss uniform unique unique_consecutive unravel_index
    values vander view_as_complex view_as_real xpu zeta
"""

# Names that are not ops: attributes of tensors, and the parts of `torch` that model code uses.
_OTHERS = """
    Generator Size Tensor amp autograd backends compile compiler complex128 complex64 distributed distributions
    enable_grad get_autocast_dtype get_autocast_gpu_dtype grad grad_fn inference_mode is_autocast_enabled is_cpu is_cuda
    is_grad_enabled is_leaf is_meta is_nested is_pinned is_quantized is_signed is_sparse itemsize jit layout manual_seed
    names nbytes new no_grad ops promote_types register_hook requires_grad resize resize_as result_type storage
    storage_offset strided uint16 uint32 uint64 untyped_storage utils vmap
"""

LACKING = frozenset((_NAMES + _OTHERS).split())
