"""Tells an operator's webhook of requests for approval, endings and tenants' caps."""

URL_VARIABLE = "OUTLAY_WEBHOOK_URL"
SECRET_VARIABLE = "OUTLAY_WEBHOOK_SECRET"
