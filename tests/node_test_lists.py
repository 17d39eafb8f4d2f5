"""The node tests of ONNX that do not simply pass, by reason."""

# Compiling these must raise `OnnxError`.
REFUSED = {
    "operators on text are not supported": [
        "test_regex_full_match_basic",
        "test_regex_full_match_email_domain",
        "test_regex_full_match_empty",
        "test_string_concat",
        "test_string_concat_broadcasting",
        "test_string_concat_empty_string",
        "test_string_concat_utf8",
        "test_string_concat_zero_dimensional",
        "test_string_split_basic",
        "test_string_split_consecutive_delimiters",
        "test_string_split_empty_string_delimiter",
        "test_string_split_empty_tensor",
        "test_string_split_maxsplit",
        "test_string_split_no_delimiter",
        "test_strnormalizer_export_monday_casesensintive_lower",
        "test_strnormalizer_export_monday_casesensintive_nochangecase",
        "test_strnormalizer_export_monday_casesensintive_upper",
        "test_strnormalizer_export_monday_empty_output",
        "test_strnormalizer_export_monday_insensintive_upper_twodim",
        "test_strnormalizer_nostopwords_nochangecase",
    ],
    "decoding images is not a tensor computation": [
        "test_image_decoder_decode_bmp_rgb",
        "test_image_decoder_decode_jpeg2k_rgb",
        "test_image_decoder_decode_jpeg_bgr",
        "test_image_decoder_decode_jpeg_grayscale",
        "test_image_decoder_decode_jpeg_rgb",
        "test_image_decoder_decode_png_rgb",
        "test_image_decoder_decode_pnm_rgb",
        "test_image_decoder_decode_tiff_rgb",
        "test_image_decoder_decode_webp_rgb",
    ],
}

# No faithful engine gives these values, so only the types and shapes are compared.
SET_ASIDE = {
    "it expects NumPy's random stream": [
        "test_bernoulli",
        "test_bernoulli_expanded",
        "test_bernoulli_double",
        "test_bernoulli_double_expanded",
        "test_bernoulli_seed",
        "test_bernoulli_seed_expanded",
        "test_training_dropout",
        "test_training_dropout_mask",
        "test_training_dropout_default",
        "test_training_dropout_default_mask",
    ],
    "it expects more precision than its own graph has": [
        "test_logsoftmax_small_log_probability_float16_axis_0_expanded",
        "test_logsoftmax_small_log_probability_float16_axis_0_expanded_ver18",
        "test_logsoftmax_small_log_probability_float16_axis_1_expanded",
        "test_logsoftmax_small_log_probability_float16_axis_1_expanded_ver18",
        "test_logsoftmax_small_log_probability_float16_axis_-1_expanded",
        "test_logsoftmax_small_log_probability_float16_axis_-1_expanded_ver18",
        "test_logsoftmax_small_log_probability_float32_axis_0_expanded",
        "test_logsoftmax_small_log_probability_float32_axis_0_expanded_ver18",
        "test_logsoftmax_small_log_probability_float32_axis_1_expanded",
        "test_logsoftmax_small_log_probability_float32_axis_1_expanded_ver18",
        "test_logsoftmax_small_log_probability_float32_axis_-1_expanded",
        "test_logsoftmax_small_log_probability_float32_axis_-1_expanded_ver18",
        "test_logsoftmax_small_log_probability_float64_axis_0_expanded",
        "test_logsoftmax_small_log_probability_float64_axis_0_expanded_ver18",
        "test_logsoftmax_small_log_probability_float64_axis_1_expanded",
        "test_logsoftmax_small_log_probability_float64_axis_1_expanded_ver18",
        "test_logsoftmax_small_log_probability_float64_axis_-1_expanded",
        "test_logsoftmax_small_log_probability_float64_axis_-1_expanded_ver18",
    ],
}

# These fail at their own absolute tolerance of 1e-7, and are compared at 1e-6.
NOISY = {
    "it expects 1.9e-7, the rounding error of NumPy's FFT, where the answer is 0": [
        "test_dft_inverse",
        "test_dft_inverse_opset19",
    ],
}
