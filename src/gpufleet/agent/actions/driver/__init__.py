"""Installing the NVIDIA driver, from NVIDIA's packages or from the distribution's."""
