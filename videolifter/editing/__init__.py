"""Operations on a reconstructed scene."""
