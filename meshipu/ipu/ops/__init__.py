"""Operations for IPU programs."""
