"""The HTML report. Python picks the data; `report.js` draws it."""
